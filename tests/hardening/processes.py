"""Running code that might crash or hang in a process of its own."""

import subprocess
import sys
import textwrap

PRELUDE = """
import os, resource, signal, sys, threading, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import keyrail as kr
"""


def succeeds(*pieces):
    code = PRELUDE + "".join(map(textwrap.dedent, pieces))
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, f"exit {done.returncode}: {done.stderr[-1000:]}"
