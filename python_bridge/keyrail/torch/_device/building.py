"""Compiles the adapter for the installed PyTorch, once, and keeps it in the user's cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

import keyrail as kr

_SOURCES = Path(__file__).parent / "adapter"
_HEADERS = Path(kr.__file__).parent / "include"
_FLAGS = "-std=c++20 -O2 -DNDEBUG -shared -pthread -fPIC -fvisibility=hidden -Wl,-z,defs"


def adapter_path() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("KEYRAIL_CACHE") or Path(caches) / "keyrail")
    library = cache.absolute() / "torch" / f"adapter-{_digest()}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = library.with_suffix(".lock").open("w")
    except OSError as error:
        error.add_note("Keyrail keeps PyTorch's adapter there. KEYRAIL_CACHE names another folder.")
        raise
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The processes of a job start together.
        if not library.exists():
            _compile(unfinished := library.with_suffix(".unfinished"))
            unfinished.replace(library)
    return library


def _digest() -> str:
    """Of all that the library depends on. Builds of one version of PyTorch can differ."""
    libtorch = Path(torch._C.__file__).resolve()
    facts = _FLAGS, torch.__version__, torch.version.git_version, libtorch, libtorch.stat().st_size
    digest = hashlib.sha256(repr(facts).encode())
    for file in [*sorted(_SOURCES.rglob("*.*")), *sorted(_HEADERS.rglob("*.h"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:20]


def _compile(library: Path) -> None:
    from torch.utils import cpp_extension

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise kr.PluginError(
            "keyrail.torch.device has to compile a small adapter for your PyTorch, but there is no "
            f"C++ compiler {compiler[0]!r}. Install g++ 12 or later, or name a compiler in CXX. "
            "torch.compile with the option 'device' needs none"
        )
    command = [
        *compiler,
        *_FLAGS.split(),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *["-DUSE_DISTRIBUTED"] * torch.distributed.is_available(),
        f"-I{_HEADERS}",
        f"-I{_SOURCES}",
        f"-I{_SOURCES / 'stand_ins'}",
        *(f"-isystem{folder}" for folder in cpp_extension.include_paths()),
        *("-x", "c++", "-", "-o", str(library)),
        *(f"-L{folder}" for folder in cpp_extension.library_paths()),
        *("-lc10", "-ltorch_cpu"),
    ]
    # As one unit, since most of the time goes to PyTorch's headers.
    unit = "".join(f'#include "{file.name}"\n' for file in sorted(_SOURCES.glob("*.cc")))
    done = subprocess.run(command, input=unit, capture_output=True, text=True)
    if done.returncode != 0:
        raise kr.PluginError(
            f"the adapter for PyTorch {torch.__version__} did not compile. It needs a C++20 "
            f"compiler, such as g++ 12.\n{shlex.join(command)}\n{done.stderr[:4000]}"
        )
