"""Traces every public function, then replays it at other sizes and under `kr.grad`.

A graph has to give eager's answer or a clear error, whatever branches the function's Python takes.
"""

import inspect

import numpy as np
import pytest

import keyrail as kr
from keyrail import fft, linalg, nn

REFUSALS = (kr.GuardError, kr.DataDependentError, NotImplementedError)

# Each takes two matrices. The sizes of each pair, and then those of the replays:
TRACED = [((3, 3), (3, 3)), ((3, 4), (4, 3)), ((3, 4), (2, 4))]
REPLAYED = [*TRACED, ((4, 4), (4, 4)), ((5, 2), (2, 5)), ((1, 3), (1, 3)), ((2, 2), (1, 2))]


def ints(x):
    return x.astype(kr.int64)


def indices(x):
    return ints(x > 0)


def images(x):
    return kr.stack([x, x * 2])[None]


def definite(x):
    return x @ x.T + kr.eye(x.shape[0])


def rng():
    return kr.random.default_rng(0)


def on_ints(f):
    count = len(required(f))
    return lambda x, y: f(*[ints(x), ints(abs(y))][:count])


def required(f):
    parameters = inspect.signature(f).parameters.values()
    return [p for p in parameters if p.default is p.empty]


def broadcast_and_ask(x, y):
    return [each * each.readonly for each in kr.broadcast_arrays(x, y)]


# A function that is not here takes one or both of the matrices.
CALLS = {
    "arange": [lambda x, y: kr.arange(x.shape[0], y.size)],
    "array_equal": [lambda x, y: x * 2 if kr.array_equal(x * 0, y * 0) else x],
    "astype": [lambda x, y: kr.astype(x, kr.float32)],
    "broadcast_arrays": [broadcast_and_ask],
    "broadcast_shapes": [lambda x, y: kr.ones(kr.broadcast_shapes(x.shape, y.shape))],
    "broadcast_to": [lambda x, y: kr.broadcast_to(x[0], y.shape)],
    "clip": [lambda x, y: kr.clip(x, 0, y)],
    "cumulative_prod": [lambda x, y: kr.cumulative_prod(x, 1)],
    "cumulative_sum": [lambda x, y: kr.cumulative_sum(x, 0, include_initial=True)],
    "dequantize": [lambda x, y: kr.dequantize(kr.quantize(x, 8, 1))],
    "diag": [lambda x, y: kr.diag(x, 1), lambda x, y: kr.diag(x[0], -1)],
    "einsum": [
        lambda x, y: kr.einsum("ij,jk", x, y),
        lambda x, y: kr.einsum("ij,ij->j", x, y),
        lambda x, y: kr.einsum("ii", x),
    ],
    "empty": [lambda x, y: kr.empty(x.shape).fill_(1)],
    "empty_like": [lambda x, y: kr.empty_like(x).fill_(1)],
    "expand_dims": [lambda x, y: kr.expand_dims(x, 1)],
    "eye": [lambda x, y: kr.eye(*x.shape, k=y.shape[0] - 3)],
    "full": [lambda x, y: kr.full(x.shape, y[0, 0]), lambda x, y: kr.full(x.shape, y.size)],
    "full_like": [lambda x, y: kr.full_like(x, y.size)],
    "identity": [lambda x, y: kr.identity(x.shape[0])],
    "linspace": [
        lambda x, y: kr.linspace(x[0, 0], y[0, 0], x.shape[1]),
        lambda x, y: kr.linspace(x[0], 2, y.shape[0], endpoint=False),
    ],
    "meshgrid": [lambda x, y: kr.meshgrid(x[0], y[0])],
    "moveaxis": [lambda x, y: kr.moveaxis(x, 0, 1)],
    "ones": [lambda x, y: kr.ones(x.shape)],
    "pad": [
        lambda x, y: kr.pad(x, 1, constant_values=y[0, 0]),
        lambda x, y: kr.pad(x, (y.shape[0] - 1, 2), "reflect"),
    ],
    "permute_dims": [lambda x, y: kr.permute_dims(x, (1, 0))],
    "quantize": [lambda x, y: nn.linear(x, kr.quantize(y, 4, 2))],
    "repeat": [
        lambda x, y: kr.repeat(x, y.shape[0], 1),
        lambda x, y: kr.repeat(x, indices(y[0]), 1),
    ],
    "reshape": [lambda x, y: kr.reshape(x.T, y.shape)],
    "roll": [lambda x, y: kr.roll(x, y.shape[0], 1)],
    "searchsorted": [lambda x, y: kr.searchsorted(kr.sort(x[0]), y)],
    "shares_storage": [lambda x, y: x * kr.shares_storage(x, x.T.contiguous())],
    "split": [lambda x, y: kr.split(x, 3), lambda x, y: kr.split(x, [y.shape[1] - 1], 1)],
    "swapaxes": [lambda x, y: kr.swapaxes(x, 0, 1)],
    "sym_max": [lambda x, y: x * kr.sym_max(*y.shape)],
    "sym_min": [lambda x, y: x * kr.sym_min(*y.shape)],
    "take": [lambda x, y: kr.take(x, indices(y), 1)],
    "take_along_axis": [lambda x, y: kr.take_along_axis(x, indices(y), 1)],
    "tile": [lambda x, y: kr.tile(x, y.shape)],
    "topk": [lambda x, y: kr.topk(x, 2), lambda x, y: kr.topk(x, 1, 0, largest=False)],
    "unique": [lambda x, y: kr.unique(x, True, True, True)],
    "where": [lambda x, y: kr.where(x > 0, x, y), lambda x, y: kr.where(x > 0)],
    "zeros": [lambda x, y: kr.zeros(x.shape)],
    "fft.fftfreq": [lambda x, y: fft.fftfreq(x.size)],
    "fft.rfftfreq": [lambda x, y: fft.rfftfreq(x.size)],
    "linalg.cholesky": [lambda x, y: linalg.cholesky(definite(x))],
    "linalg.inv": [lambda x, y: linalg.inv(definite(x))],
    "linalg.lu_solve": [
        lambda x, y, trans=trans: linalg.lu_solve(linalg.lu_factor(definite(x)), y, trans)
        for trans in (0, 1)
    ],
    "linalg.matrix_norm": [
        lambda x, y, ord=ord: linalg.matrix_norm(x, ord=ord) for ord in ("fro", 1, -kr.inf, 2)
    ],
    "linalg.matrix_power": [lambda x, y: linalg.matrix_power(x, y.shape[0] - 1)],
    "linalg.outer": [lambda x, y: linalg.outer(x[0], y[0])],
    "linalg.solve": [lambda x, y: linalg.solve(definite(x), y)],
    "linalg.solve_triangular": [lambda x, y: linalg.solve_triangular(definite(x), y)],
    "linalg.vector_norm": [
        lambda x, y, ord=ord: linalg.vector_norm(x, axis=1, ord=ord)
        for ord in (2, 0, 0.5, 1, 3, kr.inf)
    ],
    "nn.avg_pool2d": [lambda x, y: nn.avg_pool2d(images(x), 2, ceil_mode=True)],
    "nn.batch_norm": [
        lambda x, y: nn.batch_norm(x, y[0], abs(y[0])),
        lambda x, y: nn.batch_norm(x, None, None, training=True),
    ],
    "nn.cross_entropy": [lambda x, y: nn.cross_entropy(x, indices(x[:, 0]))],
    "nn.dropout": [lambda x, y: nn.dropout(x, generator=rng())],
    "nn.embedding": [
        lambda x, y: nn.embedding(indices(x), y),
        lambda x, y: nn.embedding(indices(x), y, padding_idx=0, scale_grad_by_freq=True),
    ],
    "nn.embedding_bag": [
        lambda x, y: nn.embedding_bag(indices(x), y),
        lambda x, y: nn.embedding_bag(indices(x), y, scale_grad_by_freq=True),
    ],
    "scaled_matmul": [
        lambda x, y: kr.scaled_matmul(*(z.astype(kr.float32) for z in (x, y.T, x[:, :1], y[:, 0])))
    ],
    "nn.grouped_matmul": [lambda x, y: nn.grouped_matmul(x, kr.stack([y, -y]), kr.asarray([1, 2]))],
    "nn.interpolate": [
        lambda x, y: nn.interpolate(images(x), y.shape),
        lambda x, y: nn.interpolate(images(x), scale_factor=(1.5, 1.7), mode="bilinear"),
    ],
    "nn.group_norm": [
        lambda x, y: nn.group_norm(x, 1, y[0]),
        lambda x, y: nn.group_norm(images(x), 2),
    ],
    "nn.max_pool2d": [lambda x, y: nn.max_pool2d(images(x), 2, return_indices=True)],
    "nn.rms_norm": [lambda x, y: nn.rms_norm(x, y.shape, y)],
    "nn.scaled_dot_product_attention": [
        lambda x, y: nn.scaled_dot_product_attention(x, y, y, is_causal=True),
        lambda x, y: nn.scaled_dot_product_attention(x, y, y, dropout_p=0.5, generator=rng()),
        lambda x, y: nn.scaled_dot_product_attention(images(x), y[None], y[None], enable_gqa=True),
    ],
    "random.default_rng": [
        lambda x, y: rng().normal(x, abs(y)),
        lambda x, y: rng().uniform(x, x + 1),
        lambda x, y: rng().integers(0, x.size, y.shape),
        lambda x, y: rng().permutation(x, axis=1),
    ],
}
for rank, shaped in enumerate([lambda x: x[:, None], images, lambda x: images(x)[None]], 1):
    for name in ("adaptive_avg_pool", "adaptive_max_pool"):
        f = getattr(nn, f"{name}{rank}d")
        CALLS[f"nn.{f.__name__}"] = [lambda x, y, f=f, s=shaped: f(s(x), y.shape[0])]
    f, g = getattr(nn, f"conv{rank}d"), getattr(nn, f"conv_transpose{rank}d")
    CALLS[f"nn.{f.__name__}"] = [lambda x, y, f=f, s=shaped: f(s(x), s(y), padding="same")]
    CALLS[f"nn.{g.__name__}"] = [lambda x, y, g=g, s=shaped: g(s(x), s(y).swapaxes(0, 1), None, 2)]
for name in ("concat", "concatenate", "hstack", "stack", "vstack"):
    CALLS[name] = [lambda x, y, name=name: getattr(kr, name)([x, y])]
for name in kr.__all__:
    if name.startswith("bitwise_") or name in ("invert", "left_shift", "right_shift"):
        CALLS[name] = [on_ints(getattr(kr, name))]

# These compute no tensor, or have tests of their own under tracing.
OTHERS = set(
    """__array_namespace_info__ assume autocast can_cast current_stream device_stats devices
    empty_cache enable_grad estimate fake_mode fallback_counts finfo from_dlpack functionalize
    get_default_device get_num_threads grad iinfo is_grad_enabled isdtype load_graph load_plugin
    load_safetensors make_graph memory_stats no_compile no_fallback no_grad plugin_mode plugins
    primitives profile reset_peak_memory result_type save_safetensors set_default_device
    set_num_threads synchronize transfer_stats value_and_grad verify""".split()  # noqa: SIM905
)


def every_call():
    for module in (kr, fft, linalg, nn, kr.random):
        for name in module.__all__:
            f = getattr(module, name)
            label = f"{module.__name__}.{name}".removeprefix("keyrail.")
            if callable(f) and not isinstance(f, type) and label not in OTHERS:
                plain = [lambda x, y, f=f: f(*[x, y][: len(required(f))])]
                yield from (pytest.param(call, id=label) for call in CALLS.get(label, plain))


def matrices(shapes):
    """With zeros and ties, where a function is likeliest to have a special case."""
    draw = np.random.default_rng(0)
    x, y = (draw.integers(-4, 5, shape) / 2 for shape in shapes)
    x[0] = 0
    return kr.asarray(x), kr.asarray(y)


def leaves(result):
    parts = result if isinstance(result, (tuple, list)) else [result]
    return [kr.asarray(part) for part in parts]


def gradients_of(f):
    def loss(x, y):
        terms = [kr.sin(part).sum() for part in leaves(f(x, y)) if part.dtype.kind == "f"]
        return sum(terms, kr.zeros(()))

    return kr.grad(loss, argnums=(0, 1))


def outcome(f, args):
    try:
        return [part.numpy() for part in leaves(f(*args))]
    except (ValueError, IndexError, *REFUSALS) as error:
        return error


def agrees(got, expected):
    """False for a refusal, and fails for any other difference."""
    if isinstance(got, REFUSALS):
        return False
    assert isinstance(got, Exception) == isinstance(expected, Exception), (got, expected)
    if isinstance(got, Exception):
        return False
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-12, strict=True)
    return True


@pytest.mark.parametrize("f", every_call())
def test_a_replay_gives_eagers_answer_or_refuses(f):
    inputs = [matrices(shapes) for shapes in REPLAYED]
    expected = [(outcome(f, args), outcome(gradients_of(f), args)) for args in inputs]
    answers = 0
    for example, (answer, _) in zip(inputs[: len(TRACED)], expected, strict=False):
        if isinstance(answer, Exception):
            continue
        for options in ({"mode": "symbolic", "min_size": 1}, {"mode": "real"}):
            try:
                graph = kr.make_graph(f, **options)(*example)
            except kr.DataDependentError:
                continue
            for args, (values, gradients) in zip(inputs, expected, strict=True):
                if agrees(outcome(graph, args), values):
                    answers += 1
                    agrees(outcome(gradients_of(graph), args), gradients)
    assert answers > 0


def test_a_traced_norm_has_no_gradient_at_zero():
    for order in (2, 0.5, 1, 3):
        graph = kr.make_graph(lambda x, order=order: linalg.vector_norm(x, ord=order))(kr.ones(3))
        assert kr.grad(graph)(kr.zeros(3)).tolist() == [0, 0, 0]


def test_a_traced_end_or_filler_gets_its_gradient():
    def f(x):
        return kr.linspace(x, 1, 3).sum() + kr.pad(kr.ones(2), 2, constant_values=x).sum()

    x = kr.asarray(0.5)
    assert kr.grad(kr.make_graph(f)(x))(x).item() == 1.5 + 4
