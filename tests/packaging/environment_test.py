"""tools/environment, against an installer that only records its calls."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

INSTALLER = """#!/bin/sh
echo "$*" >> "$HOME/calls"
while [ "$1" != --prefix ]; do shift; done
mkdir "$2" || exit
if [ -e "$HOME/interrupt" ]; then
  touch "$2/debris"
  exit 1
fi
echo progress
sleep 0.1
touch "$2/program"
"""


class Machine:
    def __init__(self, home):
        self.home = home
        self.script = home / "checkout/tools/environment"
        self.pins = home / "checkout/third_party/environments/demo.txt"
        installer = home / "bin/micromamba"
        for file in (self.script, self.pins, installer):
            file.parent.mkdir(parents=True)
        shutil.copy("tools/environment", self.script)
        self.pins.write_text("# A comment.\nalpha=1  # Another.\n\nbeta=2=x*\n")
        installer.write_text(INSTALLER)
        installer.chmod(0o755)

    def run(self, name="demo"):
        env = {"HOME": str(self.home), "PATH": f"{self.home / 'bin'}:{os.environ['PATH']}"}
        return subprocess.run([self.script, name], env=env, capture_output=True, text=True)

    def prefix(self):
        result = self.run()
        assert result.returncode == 0, result.stderr
        prefix = Path(result.stdout.removesuffix("\n"))
        assert (prefix / "program").exists()
        return prefix

    def calls(self):
        return (self.home / "calls").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "a home")


def test_callers_at_the_same_time_share_one_installation(machine):
    with ThreadPoolExecutor(4) as pool:
        [prefix] = set(pool.map(lambda _: machine.prefix(), range(4)))
    assert prefix.parent == machine.home / ".cache/keyrail"
    [call] = machine.calls()
    assert call.endswith("--override-channels --channel conda-forge alpha=1 beta=2=x*")


def test_an_interrupted_installation_starts_again(machine):
    (machine.home / "interrupt").touch()
    result = machine.run()
    assert result.returncode != 0
    assert result.stdout == ""
    (machine.home / "interrupt").unlink()
    assert not (machine.prefix() / "debris").exists()


def test_only_a_changed_pin_makes_a_new_environment(machine):
    first = machine.prefix()
    machine.pins.write_text("alpha=1\nbeta=2=x*\n")
    assert machine.prefix() == first
    machine.pins.write_text("alpha=2\nbeta=2=x*\n")
    assert machine.prefix() != first
    assert len(machine.calls()) == 2


def test_an_unknown_name_is_refused(machine):
    result = machine.run("nonesuch")
    assert result.returncode != 0
    assert "'nonesuch'" in result.stderr
