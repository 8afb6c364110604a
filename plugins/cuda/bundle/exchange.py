"""DLPack exchange with PyTorch and CuPy. The producer is busy, so a missing wait would show."""

import importlib.util
import unittest
from typing import Any

import torch

import keyrail as kr

SIZE, STEPS = 1 << 26, 50

HAS_CUPY = importlib.util.find_spec("cupy") is not None
if HAS_CUPY:
    import cupy
needs_cupy = unittest.skipUnless(HAS_CUPY, "CuPy is not installed")


def count_up(x: Any) -> Any:
    for _ in range(STEPS):
        x += 1
    return x


def ours() -> Any:
    return count_up(kr.zeros(SIZE, dtype=kr.float32, device="cuda"))


class Exchange(unittest.TestCase):
    def test_to_pytorch(self) -> None:
        for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
            with torch.cuda.stream(stream), kr.Stream("cuda"):
                self.assertEqual(torch.from_dlpack(ours()).min().item(), STEPS)

    def test_from_pytorch(self) -> None:
        for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
            with torch.cuda.stream(stream):
                theirs = count_up(torch.zeros(SIZE, device="cuda"))
                self.assertEqual(kr.from_dlpack(theirs).min().item(), STEPS)

    @needs_cupy
    def test_to_cupy(self) -> None:
        with cupy.cuda.Stream(non_blocking=True):
            self.assertEqual(cupy.from_dlpack(ours()).min().item(), STEPS)

    @needs_cupy
    def test_from_cupy(self) -> None:
        with cupy.cuda.Stream(non_blocking=True):
            theirs = count_up(cupy.zeros(SIZE, cupy.float32))
            self.assertEqual(kr.from_dlpack(theirs).min().item(), STEPS)

    @needs_cupy
    def test_managed_memory(self) -> None:
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            theirs = count_up(cupy.zeros(SIZE, cupy.float32))
        self.assertEqual(kr.from_dlpack(theirs).min().item(), STEPS)

    def test_memory_and_strides_are_shared(self) -> None:
        for dtype in [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.complex64]:
            theirs = torch.zeros((3, 4), dtype=dtype, device="cuda")
            view = kr.from_dlpack(theirs.T[1::2])
            view[...] = True
            self.assertEqual(torch.from_dlpack(view).data_ptr(), theirs.T[1::2].data_ptr())
            self.assertEqual(theirs.tolist(), [[0, 1, 0, 1]] * 3)

    def test_pytorchs_current_device_stays(self) -> None:
        last = torch.cuda.device_count() - 1
        for theirs, index in [(0, last), (last, 0)]:
            with torch.cuda.device(theirs):
                self.assertEqual(kr.ones(3, device=f"cuda:{index}").sum().item(), 3)
                self.assertEqual(torch.cuda.current_device(), theirs)


if __name__ == "__main__":
    unittest.main()
