"""What only a real GPU can show: its conversions, its libraries, and very large tensors."""

import unittest

from models import resnet18

import keyrail as kr


class RealGpu(unittest.TestCase):
    def setUp(self) -> None:
        self.enterContext(kr.no_fallback())

    def test_every_float16_converts_as_on_the_cpu(self) -> None:
        halves = kr.arange(1 << 16).astype(kr.uint16).view(kr.float16)
        halves = halves[~kr.isnan(halves)]
        for x, dtype in [(halves, kr.float32), (halves.astype(kr.float32) * 1.0007, kr.float16)]:
            self.assertEqual(x.to("cuda").astype(dtype).tobytes(), x.astype(dtype).tobytes())

    def test_float32_is_not_rounded_to_tf32(self) -> None:
        value = 1 + 2**-12
        x = kr.full((8, 64, 32, 32), value, dtype=kr.float32, device="cuda")
        weight = kr.ones((64, 64, 3, 3), dtype=kr.float32, device="cuda")
        self.assertEqual(kr.nn.conv2d(x, weight).min().item(), 576 * value)
        self.assertEqual((x.reshape(-1, 64) @ weight.reshape(64, -1)).min().item(), 64 * value)
        print(kr.device_stats("cuda"))  # It says whether cuBLAS and cuDNN did these.

    def test_a_graph_gives_eagers_bits_as_a_cuda_graph(self) -> None:
        def block(x: kr.Tensor, weight: kr.Tensor) -> kr.Tensor:
            for _ in range(3):
                x = kr.nn.relu(kr.nn.conv2d(x, weight, padding=1)) @ x
            for axis in range(4):  # These make a CUDA graph even if no library call is captured.
                x = kr.cumulative_sum(x, axis=axis)
            return x

        rng = kr.random.default_rng(2)
        x, weight = (rng.random((8, 8, n, n), dtype=kr.float32, device="cuda") / 9 for n in (16, 3))
        graph = kr.make_graph(block)(x, weight)
        for _ in range(30):
            x *= 1.01
            self.assertEqual(graph(x, weight).tobytes(), block(x, weight).tobytes())
        self.assertNotEqual(kr.device_stats("cuda")["graph_launches"], 0)

    def test_resnet18_gives_the_cpus_logits(self) -> None:
        images = kr.random.default_rng(1).random((2, 3, 224, 224), dtype=kr.float32)
        logits = resnet18(images.to("cuda")).to("cpu")
        self.assertTrue(kr.allclose(logits, resnet18(images), rtol=1e-3, atol=1e-3))

    def test_positions_beyond_32_bits(self) -> None:
        x = kr.zeros((2**16 + 1, 2**16 + 1), dtype=kr.int8, device="cuda")
        x[-1, -2] = 1
        y = x.T + x[-1]
        self.assertEqual(int(x.argmax()), x.size - 2)
        self.assertEqual(int(y.sum()), x.shape[0] + 1)
        self.assertEqual(y[-2, -2:].tolist(), [1, 1])

    def test_a_bad_index_does_not_poison_the_context(self) -> None:
        x = kr.arange(4, device="cuda")
        with self.assertRaisesRegex(IndexError, "index 4 is out of range"):
            x[kr.full(100_000, 4, device="cuda")].tolist()
        self.assertEqual(int(x.sum()), 6)


if __name__ == "__main__":
    unittest.main(verbosity=2)
