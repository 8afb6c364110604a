"""Does each kind of work a million times, and fails if the process then holds more memory."""

import argparse
import ctypes
import gc
import sys
import time

import numpy as np

import keyrail as kr

X = kr.ones(4)
ARRAY = np.ones(4)
WEIGHT = kr.ones(4).requires_grad_()
ON_DEVICE = kr.ones(4, dtype=kr.float32, device="mtia")
GRAPH = kr.make_graph(lambda x: x * X + 1)(X)

WORK = {
    "ops": lambda: (X + X)[1:].sum().item(),
    "ops on mtia": lambda: ON_DEVICE + ON_DEVICE,
    "DLPack exchanges": lambda: np.from_dlpack(kr.from_dlpack(ARRAY)),
    "backward passes": lambda: (WEIGHT * X).sum().backward(),
    "replays": lambda: GRAPH(X),
    "traces": lambda: kr.make_graph(lambda x: x * X + 1)(X),
}


class _HeapInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint * 10),)


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _HeapInfo


def _held():
    """The bytes that malloc has handed out, and the blocks that Python's own allocator has."""
    kr.synchronize("mtia")
    gc.collect()
    counts = _mallinfo().counts
    mapped, in_use = counts[4], counts[7]
    return np.array([mapped + in_use, sys.getallocatedblocks()])


def growth(work, rounds):
    """How many more bytes and Python blocks are held after the rounds than before."""
    for _ in range(300):
        work()
    before = _held()
    for _ in range(rounds):
        work()
    return (_held() - before).tolist()


def is_flat(grown_bytes, grown_blocks):
    """The slack is for free lists. One block for each of 5,000 rounds would exceed it."""
    return grown_bytes < 64 << 10 and grown_blocks < 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1_000_000)
    rounds = parser.parse_args().rounds
    flat = True
    for name, work in WORK.items():
        start = time.perf_counter()
        grown_bytes, grown_blocks = growth(work, rounds)
        print(
            f"{rounds:,} {name}: {grown_bytes:+,} bytes, {grown_blocks:+,} Python blocks, "
            f"{time.perf_counter() - start:.1f} s",
            flush=True,
        )
        flat &= is_flat(grown_bytes, grown_blocks)
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
