"""One large call of each family of generated kernels.

`python families.py FOLDER [NAME ...]` makes the calls on the stand-in, which runs no kernel, and
writes the source of each to FOLDER/NAME/.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keyrail as kr
from keyrail import nn


def floats(*shape: int, dtype: Any = kr.float32) -> kr.Tensor:
    return kr.empty(shape, dtype=dtype, device="cuda")


def halves(*shape: int) -> kr.Tensor:
    return floats(*shape, dtype=kr.float16)


def indices(*shape: int) -> kr.Tensor:
    return floats(*shape, dtype=kr.int64)


def fused() -> None:
    x = floats(4096, 1024)
    kr.make_graph(lambda x: (x * x + 1).sum(1))(x)(x)


def put() -> None:
    floats(4096, 256)[indices(1024)] = floats(1024, 256)


def quantized() -> None:
    weight = kr.quantize(kr.ones((1024, 1024), dtype=kr.float32)).to("cuda")
    nn.linear(floats(1, 1024), weight)


FAMILIES: dict[str, Callable[[], object]] = {
    "add": lambda: floats(1 << 20) + floats(1 << 20),
    "add_halves": lambda: halves(1 << 20) + halves(1 << 20),
    "square": lambda: floats(1 << 20) ** 2,
    "complex": lambda: kr.pow(*[floats(1 << 20, dtype=kr.complex64)] * 2),
    "special": lambda: kr.ops.zeta(floats(1 << 20), floats(1 << 20)),
    "sum_rows": lambda: floats(4096, 4096).sum(1),
    "sum_odd_rows": lambda: floats(512, 50257).sum(1),
    "sum_columns": lambda: floats(4096, 4096).sum(0),
    "argmax": lambda: floats(4096, 4096).argmax(1),
    "variance": lambda: floats(4096, 4096).var(1),
    "softmax": lambda: nn.softmax(floats(4096, 4096)),
    "softmax_odd_rows": lambda: nn.softmax(floats(512, 50257)),
    "layer_norm": lambda: nn.layer_norm(floats(4096, 768), floats(768), floats(768)),
    "scan": lambda: floats(4096, 4096).cumsum(1),
    "fused": fused,
    "gather": lambda: floats(4096, 256)[indices(1024)],
    "put": put,
    "sort": lambda: kr.sort(floats(64, 8192)),
    "random": lambda: kr.random.default_rng(0).random(1 << 20, dtype=kr.float32, device="cuda"),
    "product": lambda: floats(1024, 1024) @ floats(1024, 1024),
    "convolution": lambda: nn.conv2d(floats(8, 64, 56, 56), floats(64, 64, 3, 3), padding=1),
    "pooling": lambda: nn.max_pool2d(floats(8, 64, 56, 56), 3, 2, 1),
    "attention": lambda: nn.scaled_dot_product_attention(*[halves(1, 12, 512, 64)] * 3),
    "wide_attention": lambda: nn.scaled_dot_product_attention(*[halves(1, 8, 512, 128)] * 3),
    "decoding": lambda: nn.scaled_dot_product_attention(
        floats(1, 12, 1, 64), *[floats(1, 12, 2048, 64)] * 2
    ),
    "quantized": quantized,
}

if __name__ == "__main__":
    os.environ.update(KEYRAIL_CUDA_CACHE="", KEYRAIL_CUDA_CUBLAS="none")
    for name in sys.argv[2:] or FAMILIES:
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        os.environ["STAND_IN_RECORD"] = str(folder)
        with kr.no_fallback():
            FAMILIES[name]()
