"""`keyrail check`: starts the conformance kit, which is a C++ program, with Python's plugins."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from keyrail._runtime import plugins


def _launcher() -> str:
    """The words that start this command again, for the kit to print."""
    if shutil.which("keyrail") == sys.argv[0]:
        return "keyrail check"
    return shlex.join([sys.executable, "-m", "keyrail", "check"])


def check(arguments: Sequence[str]) -> int:
    """Runs the kit, and returns its exit status."""
    # Refused ones too, so that the kit can say why a device is missing.
    files = [plugin.path for plugin in plugins.plugins() if os.path.exists(plugin.path)]
    command = [
        str(Path(__file__).parents[1] / "bin/keyrail-check"),
        *(f"--optional-plugin={file}" for file in files),
        f"--launcher={_launcher()}",
        *arguments,
    ]
    try:
        status = subprocess.call(command)
    except KeyboardInterrupt:
        status = -signal.SIGINT
    return status if status >= 0 else 128 - status
