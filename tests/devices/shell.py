"""Runs commands as a user who has installed Keyrail and a compiler would type them."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_PYTHON = shlex.quote(sys.executable)


@functools.cache
def _toolchain():
    """The compilers' folder. A test in another environment sets TOOLCHAIN_PYTHON."""
    python = os.environ.get("TOOLCHAIN_PYTHON", sys.executable)
    prefix = subprocess.check_output([python, "-Sc", "import sys; print(sys.prefix)"], text=True)
    return Path(prefix.strip(), "bin")


def shell(script, folder):
    """Runs the script with bash in the folder, up to its first failure."""
    programs = {
        "python": _PYTHON,
        "keyrail": f"{_PYTHON} -m keyrail",
        # Outside the wheel, libkeyrail.so needs the toolchain's libraries.
        "cc": shlex.join([str(_toolchain() / "cc"), f"-Wl,-rpath-link,{_toolchain().parent}/lib"]),
        "c++": shlex.quote(str(_toolchain() / "g++")),
    }
    with tempfile.TemporaryDirectory() as commands:
        for name, program in programs.items():
            Path(commands, name).write_text(f'#!/bin/sh\nexec {program} "$@"\n')
            Path(commands, name).chmod(0o755)
        environment = os.environ | {"PATH": f"{commands}:{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-euc", script], cwd=folder, env=environment, capture_output=True, text=True
        )


def output_of(script, folder):
    result = shell(script, folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
