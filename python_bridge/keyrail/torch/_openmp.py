"""Takes the cores back from PyTorch's OpenMP threads.

After each large operator those threads spin, for up to 0.2 s, in the hope of another. A program
that alternates between the two libraries, as `generate` does, would never let them sleep.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

import keyrail as kr

_SOFT_PAUSE = 1  # omp_pause_soft
_FOREVER = 2**31 - 1  # As a block time.
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags of a Linux process.


def stop_spinning() -> None:
    """Sends the team of the calling thread to sleep. PyTorch's next large operator wakes it."""
    threads = torch.get_num_threads()
    if threads > 1 and threads + kr.get_num_threads() - 1 > len(os.sched_getaffinity(0)):
        _way_to_stop()(threads)


@cache
def _way_to_stop() -> Callable[[int], object]:
    runtime = ctypes.CDLL(torch._C.__file__)  # Its symbols include those of what it links.
    if hasattr(runtime, "kmp_set_blocktime"):
        # If another package has loaded GNU's runtime, the other names would be found there.
        runtime = _library_of(runtime.kmp_set_blocktime)
        return lambda threads: _end_block_time(runtime, threads)
    # GNU's runtime ends the threads. After a fork it would wait for the parent's for good.
    if hasattr(runtime, "omp_pause_resource_all") and not _is_forked():
        return lambda _: runtime.omp_pause_resource_all(_SOFT_PAUSE)
    return lambda _: None


os.register_at_fork(after_in_child=_way_to_stop.cache_clear)


def _library_of(function: object) -> ctypes.CDLL:
    found = (ctypes.c_size_t * 4)()  # A Dl_info, which starts with the path.
    ctypes.CDLL(None).dladdr(function, found)
    return ctypes.CDLL(os.fsdecode(ctypes.string_at(found[0])))


def _end_block_time(runtime: ctypes.CDLL, threads: int) -> None:
    """With LLVM's runtime or Intel's, a thread learns how long to spin as it leaves a region."""
    block_time = runtime.kmp_get_blocktime()
    if block_time == _FOREVER:  # The user has asked for that, and it could not be set again.
        return
    runtime.kmp_set_blocktime(0)
    try:
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, threads, 0)  # It does nothing.
    finally:
        runtime.kmp_set_blocktime(block_time)


def _is_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
