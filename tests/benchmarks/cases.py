"""What compare.py measures. To add a case, add a line to SUITES.

An expression sees its case's inputs, its library as `xp`, that library's layers as `nn`, and the
names in libraries.py. Every library has to give the same answer.
"""

from dataclasses import dataclass, field

LIBRARIES = ("keyrail", "numpy", "torch")


@dataclass
class Timed:
    """An expression that is evaluated over and over in a library's long-lived process."""

    name: str
    expressions: dict[str, list[str]]  # By library. The fastest of its spellings counts.
    inputs: dict[str, str] = field(default_factory=dict)  # Expressions too, evaluated once.
    per: int = 1  # How many units of work one evaluation does.
    unit = "s"


@dataclass
class Fresh:
    """A program that runs in a new interpreter each time, and prints its own measurement."""

    name: str
    programs: dict[str, str]  # By library.
    unit: str


def op(name, expression, *, numpy=None, torch=None, **inputs):
    """A case for all three libraries. `numpy` and `torch` are their spellings, if they differ."""
    spellings = [expression, numpy or expression, torch or expression]
    return Timed(name, {k: [v] for k, v in zip(LIBRARIES, spellings, strict=True)}, inputs)


def layer(name, expression, **inputs):
    """A case that NumPy does not have."""
    return Timed(name, {"keyrail": [expression], "torch": [expression]}, inputs)


def generate(name, prompt_length, count):
    """Greedy generation from an empty cache, timed for each token that it gives."""
    expressions = {
        "keyrail": [f"list(gpt2().generate(prompt, {count}))"],
        "torch": [f"gpt2(repack={flag}).generate(prompt, {count})" for flag in (False, True)],
    }
    return Timed(name, expressions, {"prompt": f"list(range(1000, {1000 + prompt_length}))"}, count)


IMPORT_TIME = """
import time
start = time.perf_counter()
import {library}
print(time.perf_counter() - start)
"""

# The library's own code and data count against it, since `idle` is read before it is imported.
DECODING_MEMORY = """
import os, pathlib
def resident(field):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0])
idle = resident("VmRSS:")
from {module} import GPT2
folder = pathlib.Path(os.environ["GPT2_FOLDER"])
list({load}(folder).generate(list(range(1000, 1008)), 64))
peak = resident("VmHWM:")
from libraries import gpt2_bytes
print((peak - idle) / gpt2_bytes(folder, positions=8 + 63))
"""

EIGHT = "normal(8)"
LARGE = "normal(2048, 2048)"


def elementwise(side):
    square = f"normal({side}, {side})"
    positive = f"abs({square}) + 0.1"
    doubles, halves = (f"normal({side}, {side}, dtype=np.float{bits})" for bits in (64, 16))

    def cast(name, source, dtype):
        return op(name, f"a.astype(xp.{dtype})", torch=f"a.to(xp.{dtype})", a=source)

    return [
        op("add", "a + b", a=square, b=square),
        op("divide", "a / b", a=square, b=square),
        op("add a row", "a + b", a=square, b=f"normal({side})"),
        op("times a column", "a * b", a=square, b=f"normal({side}, 1)"),
        op("add a transpose", "a + b.T", a=square, b=square),
        op("add float32 to float64", "a + b", a=doubles, b=square),
        op("add float16", "a + b", a=halves, b=halves),
        op("exp", "xp.exp(a)", a=square),
        op("log", "xp.log(a)", a=positive),
        op("tanh", "xp.tanh(a)", a=square),
        op("sin", "xp.sin(a)", a=square),
        op("pow", "a ** b", a=positive, b=square),
        op("where", "xp.where(c, a, b)", c=f"{square} > 0", a=square, b=square),
        cast("cast to float64", square, "float64"),
        cast("cast to float16", square, "float16"),
        cast("cast to int32", f"{square} * 100", "int32"),
    ]


def statistics(side):
    """Reductions, running sums and sorts of a square matrix."""
    a = f"normal({side}, {side})"
    cases = [op(name, f"a.{name}()", a=a) for name in ("sum", "max", "argmax")]
    for axis in (0, 1):
        cases += [
            op(f"sum, axis {axis}", f"a.sum({axis})", a=a),
            op(f"max, axis {axis}", f"a.max({axis})", torch=f"a.amax({axis})", a=a),
            op(f"argmax, axis {axis}", f"a.argmax({axis})", a=a),
            op(f"var, axis {axis}", f"a.var({axis})", torch=f"a.var({axis}, correction=0)", a=a),
            op(f"cumulative sum, axis {axis}", f"a.cumsum({axis})", a=a),
        ]
    flat = f"normal({side * side})"
    return [
        *cases,
        # Whole numbers, since NumPy's running sum of others drifts too far to be compared.
        op("cumulative sum", "a.cumsum(0)", a=f"abs({flat}).round()"),
        op("sort", "xp.sort(a)", torch="a.sort().values", a=flat),
        op("sort, axis 1", "xp.sort(a)", torch="a.sort().values", a=a),
    ]


def layers(side, images):
    square, row, channels = f"normal({side}, {side})", f"normal({side})", images[1]
    return [
        op("softmax", "nn.softmax(a, -1)", a=square),
        op(
            "layer norm",
            "nn.layer_norm(a, weight, bias)",
            torch="nn.layer_norm(a, weight.shape, weight, bias)",
            a=square,
            weight=row,
            bias=row,
        ),
        op(
            "conv2d 3x3",
            "nn.conv2d(a, weight, bias, padding=1)",
            a=f"normal{images}",
            weight=f"normal({channels}, {channels}, 3, 3) / 16",
            bias=f"normal({channels})",
        ),
    ]


def selections(side):
    """Cases that pick from, or join, square matrices."""
    a = f"normal({side}, {side})"
    rows, anywhere = (f"own(rng.integers(0, {n}, {n}))" for n in (side, side * side))
    pairs = f"own(rng.integers(0, {side}, {side * side}))"
    halves = {"a": f"normal({side // 2}, {side})", "b": f"normal({side // 2}, {side})"}
    return [
        op("concat rows", "xp.concatenate([a, b])", **halves),
        op("concat columns", "xp.concatenate([a, b], 1)", **halves),
        op("gather rows", "a[i]", torch="a.index_select(0, i)", a=a, i=rows),
        op("gather columns", "a.take(i, 1)", torch="a.index_select(1, i)", a=a, i=rows),
        op("gather elements", "a.take(i)", a=a, i=anywhere),
        op("gather by two arrays", "a[i, j]", a=a, i=pairs, j=pairs),
        op("mask selection", "a[mask]", a=a, mask=f"{a} > 0"),
        op("transposed copy", "a.T.copy()", torch="a.T.contiguous()", a=a),
    ]


def others():
    """Kernels at one size, mostly the one that they have in a well-known network."""
    count = 1 << 22
    channel = "abs(normal(256)) + 0.1"
    complex_square = "own(rng.standard_normal((1024, 2048), np.float32).view(np.complex64))"

    def convolution(name, image, weight, settings):
        expression = f"nn.conv2d(a, weight, {settings})"
        return layer(name, expression, a=f"normal{image}", weight=f"normal{weight} / 16")

    return [
        convolution("conv2d 7x7, stride 2", (1, 3, 224, 224), (64, 3, 7, 7), "stride=2, padding=3"),
        convolution(
            "conv2d 3x3, stride 2", (1, 256, 28, 28), (256, 256, 3, 3), "stride=2, padding=1"
        ),
        convolution("conv2d 1x1, on 7x7", (1, 2048, 7, 7), (512, 2048, 1, 1), "stride=1"),
        convolution("conv2d depthwise", (8, 144, 56, 56), (144, 1, 3, 3), "padding=1, groups=144"),
        layer("max pool", "nn.max_pool2d(a, 3, 2, 1)", a="normal(4, 64, 112, 112)"),
        layer(
            "batch norm",
            "nn.batch_norm(a, c, c, c, c)",
            a="normal(4, 256, 56, 56)",
            c=channel,
        ),
        layer(
            "attention",
            "nn.scaled_dot_product_attention(a, a, a, is_causal=True)",
            a="normal(1, 12, 512, 64)",
        ),
        layer(
            "embedding bag",
            "nn.embedding_bag(i, a, mode='sum')",
            i="own(rng.integers(0, 100000, (2048, 32)))",
            a="normal(100000, 64)",
        ),
        op(
            "scatter elements",
            "a.__setitem__(i, b) or a",
            a=f"normal({count})",
            i=f"own(rng.permutation({count}))",
            b=f"normal({count})",
        ),
        op("any", "a.any()", a=f"{LARGE} > 9"),
        op("multiply complex64", "a * b", a=complex_square, b=complex_square),
        op("fft", "xp.fft.fft(a)", a=complex_square),
        op(  # The numbers differ, so none is kept.
            "uniform random",
            f"xp.random.default_rng(0).random({count}, dtype=xp.float32)[:0]",
            torch=f"xp.rand({count})[:0]",
        ),
    ]


SUITES = {
    "small": [
        op("add", "a + b", a=EIGHT, b=EIGHT),
        op("times a scalar", "a * 2.0", a=EIGHT),
        op("sum", "a.sum()", a=EIGHT),
        op("slice", "a[2:6]", a=EIGHT),
        op("reshape", "a.reshape(2, 4)", a=EIGHT),
        op("8x8 matmul", "a @ b", a="normal(8, 8)", b="normal(8, 8)"),
        op("from_dlpack", "xp.from_dlpack(a)", a="np.arange(8, dtype=np.float32)"),
    ],
    "large": [
        *elementwise(2048),
        *statistics(2048),
        *layers(2048, images=(16, 64, 64, 64)),
        op("gelu", "nn.gelu(a, approximate='tanh')", a=LARGE),
        op("2048x2048 matmul", "a @ b", a=LARGE, b=LARGE),
        op("batched matmul", "a @ b", a="normal(64, 256, 256)", b="normal(64, 256, 256)"),
        *selections(2048),
    ],
    "medium": [
        *elementwise(256),
        *selections(256),
        *statistics(256),
        *layers(256, images=(2, 32, 32, 32)),
        op("256x256 matmul", "a @ b", a="normal(256, 256)", b="normal(256, 256)"),
        op("batched matmul", "a @ b", a="normal(16, 64, 64)", b="normal(16, 64, 64)"),
    ],
    "other": others(),
    "gpt2": [
        generate("decode, a token", prompt_length=1, count=32),
        generate("prefill, 256 tokens", prompt_length=256, count=1),
    ],
    "memory": [
        Fresh(
            "gpt2 peak over weights and cache, 64 tokens",
            {
                "keyrail": DECODING_MEMORY.format(
                    module="examples.language.gpt2", load="GPT2.load"
                ),
                "torch": DECODING_MEMORY.format(module="torch_gpt2", load="GPT2"),
            },
            unit="x",
        ),
    ],
    "import": [
        Fresh("time", {name: IMPORT_TIME.format(library=name) for name in LIBRARIES}, unit="s"),
    ],
}
