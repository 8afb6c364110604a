"""Graph.optimize finds layers however people spell them, and nothing that only looks so."""

import itertools
import math
import pickle

import numpy as np
import pytest

import keyrail as kr

INF = math.inf
LOWEST = float(np.finfo(np.float32).min)
ROOT = math.sqrt(2 / math.pi)
ATTENTION = "scaled_dot_product_attention"
LAYERS = {"linear", "gelu", "layer_norm", ATTENTION}


def tensors(sizes, dtype=kr.float32):
    """What the formulas below can name."""
    batch, heads, rows, keys, width = sizes
    rng = np.random.default_rng(sum(sizes))
    shapes = {
        "x": (batch, rows, width),
        "w": (width, 6),
        "wt": (6, width),
        "b": (6,),
        "g": (width,),
        "h": (width,),
        "q": (batch, rows, heads, width),
        "k": (batch, keys, heads, width),
        "v": (batch, keys, heads, width),
        "bias": (batch, 1, rows, keys),
    }
    made = {name: kr.asarray(rng.standard_normal(s)).astype(dtype) for name, s in shapes.items()}
    made |= {name: made[name].swapaxes(1, 2) for name in "qkv"}
    made["seen"] = made["bias"] > -0.5
    made["seen"][0, 0, 1] = False  # A row that sees nothing.
    made["hiding"] = kr.where(made["seen"], made["bias"], -INF)
    return made


def mean(x):
    return x.mean(axis=-1, keepdims=True)


def by_hand_softmax(x):
    e = kr.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def safe_softmax(x):
    return kr.where(kr.all(x == -INF, axis=-1, keepdims=True), 0.0, kr.nn.softmax(x))


def bmm(a, b):
    """As PyTorch spells a product of four dimensions."""
    a, b = (kr.broadcast_to(x, (*a.shape[:2], *x.shape[2:])) for x in (a, b))
    return a.reshape(-1, *a.shape[2:]) @ b.reshape(-1, *b.shape[2:])


def flat(a, b):
    return bmm(a, b).reshape(*a.shape[:3], b.shape[3])


def lower(q, k, diagonal=0):
    return kr.tril(kr.ones((q.shape[2], k.shape[2]), dtype=kr.bool, device=q.device), k=diagonal)


def constant(number, x):
    return kr.full((), number, dtype=x.dtype, device=x.device)


def rms(x, eps=1e-5):
    return x * (1 / kr.sqrt(mean(x * x) + eps))


def repeat_heads(x, repeats):
    """As Transformers spells it."""
    batch, heads, *rest = x.shape
    repeated = kr.broadcast_to(x[:, :, None], (batch, heads, repeats, *rest))
    return repeated.reshape(batch, heads * repeats, *rest)


SCOPE = {**vars(kr), **vars(kr.nn), **globals(), "attend": kr.nn.scaled_dot_product_attention}


def function(formula):
    names = [name for name in tensors([2] * 5) if name in compile(formula, "", "eval").co_names]
    return names, eval(f"lambda {', '.join(names)}: {formula}", SCOPE)


def optimized(formula, mode="fake", dtype=kr.float32, tolerance=2e-5, width=8, **options):
    """Checks it against eager, through a file and at other sizes too. Gives its operators."""
    names, f = function(formula)
    sizes = [(2, 3, 4, 5, width), (3, 2, 7, 6, 2 * width)]
    examples = [[tensors(s, dtype)[name] for name in names] for s in sizes]
    graph = kr.make_graph(f, mode, **options)(*examples[0]).optimize()
    for args in examples[: 2 if mode == "symbolic" else 1]:
        for ours in graph(*args), pickle.loads(pickle.dumps(graph))(*args):
            pairs = zip(ours, f(*args), strict=True) if type(ours) is tuple else [(ours, f(*args))]
            for found, expected in pairs:
                assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
                found, expected = (x.astype(kr.float64).numpy() for x in (found, expected))
                np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=graph)
    return [node.op.name for node in graph.nodes if not node.op.is_view]


SPELLINGS = {
    "linear": [
        "x @ w + b",
        "b + x @ wt.T",
        "x @ wt.swapaxes(0, 1)",
        "x[0, 0] @ w + b",
        "(x.reshape(-1, x.shape[2]) @ wt.mT).reshape(*x.shape[:2], -1) + b",
        "x @ wt[::-1].T[:, ::2] + b[::2]",
        "x @ w[:, 1:] + b[1:]",
    ],
    "gelu": [
        "0.5 * x * (1 + erf(x / math.sqrt(2)))",
        "x * 0.5 * (1.0 + erf(x * 0.70710678))",
        "x * (erf(x / constant(2**0.5, x)) + 1) / 2",
        "0.5 * x * (1.0 + tanh(ROOT * (x + 0.044715 * pow(x, 3.0))))",
        "0.5 * x * (1 + tanh(ROOT * (x + 0.044715 * (x * x * x))))",
        "0.5 * x * (1.0 + tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))",
        "x * (0.5 * (1 + tanh(asarray(ROOT, x.dtype) * (x + 0.044715 * x**3))))",
        "x / 2 + x / 2 * tanh(ROOT * x + ROOT * 0.044715 * square(x) * x)",
        "x * sigmoid(2 * ROOT * (x + 0.044715 * x**3))",
        "0.5 * q * (1 + erf(q / math.sqrt(2)))",
    ],
    "layer_norm": [
        "(x - mean(x)) / sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * g + h",
        "g * (x - mean(x)) / sqrt(var(x, axis=2, keepdims=True) + 1e-2) + h",
        "g * ((x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + 1e-12)) + h",
        "(x - mean(x)) * (1 / sqrt(mean(square(x - mean(x))) + 1e-5)) * g",
        "(x - mean(x)) * (1e-5 + mean((x - mean(x)) * (x - mean(x)))) ** -0.5",
        "h + (x - x.mean(axis=-1)[..., None]) * reciprocal(sqrt(x.var(axis=-1).unsqueeze(-1)))",
        "(x - x.sum(axis=-1, keepdims=True) / x.shape[-1]) / sqrt(x.var(axis=-1, keepdims=True))",
    ],
    "rms_norm": [
        "g * rms(x)",
        "x / sqrt(mean(square(x)))",
        "x * g * (mean(x**2) + 1e-6) ** -0.5",
        "x / sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + 0.1) * g",
    ],
    ATTENTION: [
        "softmax(q @ k.mT) @ v",
        "softmax(q @ k.transpose(0, 1, 3, 2) / q.shape[-1] ** 0.5) @ v",
        "by_hand_softmax(0.3 * (q @ k.mT) / constant(2, q)) @ v",
        "softmax(q[0, 0] @ k[0, 0].T * 0.3) @ v[0, 0]",
        "softmax(q @ k[:, :1].mT * 0.3) @ v[:, :1]",
        "softmax(q[0] @ k[0].mT) @ v",
        "softmax(where(lower(q, k), q @ k.mT * 0.3, -INF)) @ v",
        "softmax(where(lower(q, k), q @ k.mT * 0.3, -1e10)) @ v",
        "softmax(where(triu(ones((q.shape[2], k.shape[2]), bool), k=1), -INF, q @ k.mT)) @ v",
        "safe_softmax(q @ k.mT * 0.3 + hiding) @ v",
        "safe_softmax(where(seen, q @ k.mT, -INF)) @ v",
        "flat(softmax(flat(q, k.mT) * 0.3), v)",
        "flat(safe_softmax(flat(q, k.mT) / 3 + hiding).copy(), v)",
    ],
}


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(("layer", "formula"), [(k, f) for k, fs in SPELLINGS.items() for f in fs])
def test_a_spelling_becomes_one_node(layer, formula, mode):
    assert optimized(formula, mode, width=256 if layer == "rms_norm" else 8) == [layer]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "scores",
    [
        "q @ k.mT * 0.3 + bias",
        "hiding + q @ k.mT * 0.3",
        "q @ k.mT + hiding[0, 0, 1]",
        "q @ k.mT + hiding[..., ::-1]",
        "where(seen, q @ k.mT, -INF)",
        "where(~seen, -INF, q @ k.mT)",
        "where(seen, q @ k.mT, constant(LOWEST, q))",
        "where(lower(q, k, -1), q @ k.mT, -INF)",
        "where(lower(q, k), q @ k.mT / 3, LOWEST) + hiding",
        "where(seen.mT.copy().mT, q @ k.mT + bias[0, 0], -INF)",
    ],
)
def test_masks_keep_their_meaning_where_a_row_sees_nothing(scores, mode):
    found = optimized(f"softmax({scores}) @ v", mode)
    assert ATTENTION in found and not {"matmul", "softmax"} & set(found)


def test_a_mask_of_finite_numbers_needs_no_second_look():
    formula = "softmax(q @ k.mT + where(seen, constant(0, q), LOWEST)) @ v"
    assert optimized(formula) == ["where", ATTENTION]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("dtype", [kr.float64, kr.float16])
@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        ("linear", "linear(x, wt, b)"),
        ("linear", "linear(x, wt)"),
        ("gelu", "gelu(x)"),
        ("gelu", "gelu(x, approximate='tanh')"),
        ("layer_norm", "layer_norm(x, g, h)"),
        ("layer_norm", "layer_norm(x, None, None, 0.1)"),
        ("layer_norm", "(x - mean(x)) / sqrt(x.var(axis=-1, keepdims=True) + 1e-5)"),
        ("rms_norm", "ops.rms_norm(x, g)"),
        (ATTENTION, "attend(q, k, v)"),
        (ATTENTION, "attend(q, k, v, is_causal=True)"),
        (ATTENTION, "attend(q, k, v, hiding, scale=0.2)"),
        (ATTENTION, "attend(q, k, v, seen)"),
    ],
)
def test_decompositions_are_undone(layer, formula, dtype, mode):
    if dtype == kr.float16 and "mean" in formula:
        dtype = kr.float32  # Each reduction would widen its own copy.
    tolerance, width = 1e-12 if dtype == kr.float64 else 4e-3, 256 if layer == "rms_norm" else 8
    found = optimized(formula, mode, dtype, tolerance, width, decompose=True)
    assert [name for name in found if name != "cast"] == [layer]


def test_a_softmax_in_float32_between_half_products():
    formula = "softmax((q @ k.mT * 0.25).astype(float32)).astype(q.dtype) @ v"
    assert optimized(formula, dtype=kr.float16, tolerance=5e-3) == [ATTENTION]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("g * rms(x.astype(float32)).astype(x.dtype)", ["rms_norm"]),
        ("(g.astype(float32) * rms(x.astype(float32))).astype(x.dtype)", ["rms_norm"]),
        ("rms(x.astype(float32))", ["cast", "rms_norm"]),
        ("g * rms(x.astype(float32))", ["cast", "rms_norm"]),
        (
            "rms(x.astype(float32)).astype(int8).astype(x.dtype)",
            ["cast", "rms_norm", "cast", "cast"],
        ),
        (
            "g.astype(float32) * rms(x.astype(float32)).astype(x.dtype)",
            ["cast", "rms_norm", "multiply"],
        ),
    ],
)
def test_rms_norm_in_float32_between_half_types(formula, expected):
    assert optimized(formula, dtype=kr.float16, tolerance=2e-3) == expected


@pytest.mark.parametrize(
    "formula",
    [
        "x / (sqrt(mean(x * x)) + 1e-5)",
        "x / sqrt(mean(x * x) - 1e-5)",
        "x / sqrt(mean(x * x[::-1]) + 9)",
        "x / sqrt(x.var(axis=-1, keepdims=True) + 1e-5)",
        "x / sqrt((x * x).mean(axis=1, keepdims=True))",
        "(rms(x), mean(x * x))",
        "rms(q)",  # It is not row-major.
    ],
)
def test_a_near_miss_of_rms_norm_is_left_alone(formula):
    assert "rms_norm" not in optimized(formula, width=256)


def test_many_short_rows_are_left_to_fusion():
    assert optimized("rms(x)") == ["rms_norm"]
    assert "rms_norm" not in optimized("rms(x)", "symbolic")
    assert "rms_norm" not in optimized("rms(x.reshape(-1, 2))", width=16)


@pytest.mark.parametrize(
    ("repeat", "heads", "is_found"),
    [
        (repeat_heads, 6, True),
        (lambda x, n: kr.repeat(x, n, axis=1), 6, True),
        (lambda x, n: repeat_heads(x[:, ::-1], n), 6, True),
        (lambda x, n: kr.tile(x, (1, n, 1, 1)), 6, False),
        (lambda x, n: kr.repeat(x, n, axis=2), 2, False),
        (repeat_heads, 1, False),
    ],
)
def test_heads_that_are_repeated_for_attention_are_not_copied(repeat, heads, is_found):
    def f(q, k, v):
        return kr.nn.scaled_dot_product_attention(q, repeat(k, 3), repeat(v, 3), is_causal=True)

    def arguments(length):
        shared = tensors((2, 2, 4, length, 8))
        return tensors((2, heads, 4, length, 8))["q"].copy(), shared["k"].copy(), shared["v"].copy()

    trace = kr.make_graph(f, "symbolic", dynamic={"q": False, "k": [2], "v": [2]})
    graph = trace(*arguments(5)).optimize()
    assert all(node.op.is_view for node in graph.nodes[:-1]) == is_found
    assert_alike(graph(*arguments(7)), f(*arguments(7)))


@pytest.mark.parametrize(
    ("dtype", "last"), [(kr.float32, "quantized_linear"), (kr.float16, "linear")]
)
def test_a_weight_that_is_dequantized_only_for_a_linear_layer(dtype, last):
    made = tensors((2, 1, 4, 1, 32))
    weight, args = kr.quantize(made["wt"]), (made["x"], made["b"])

    def f(x, b):
        return x @ kr.dequantize(weight, dtype).T + b

    graph = kr.make_graph(f)(*args).optimize()
    np.testing.assert_allclose(graph(*args).numpy(), f(*args).numpy(), atol=2e-3)
    assert graph.nodes[-1].op.name == last


NEAR_MISSES = [
    "x @ w",
    "x @ w - b",
    "x @ w + b[:1]",
    "x @ w + (x @ w)[0]",
    "x @ w + b.astype(float64)",
    "(x @ w + b, x @ w)",
    "(x @ w).mT + x[0, :, 0]",
    "(x @ w).reshape(-1, 3) + b[:3]",
    "x @ broadcast_to(w, (2, *w.shape)) + b",
    "(x > 0) @ (w > 0) + (b > 0)",
    "0.5 * x * (1 + erf(x))",
    "0.5 * x * (1 - erf(x / math.sqrt(2)))",
    "0.5 * x * (1 + erf(x / 1.414))",
    "0.5 * x * (1 + tanh(x / math.sqrt(2)))",
    "0.5 * x * (1 + tanh(ROOT * (x + 0.0447 * x**3)))",
    "0.5 * x * (1 + tanh(ROOT * (x + 0.044715 * x**2)))",
    "0.5 * x[::-1] * (1 + erf(x / math.sqrt(2)))",
    "(0.5 * x * (1 + erf(x / math.sqrt(2))), erf(x / math.sqrt(2)))",
    "0.5 * x * (1 + erf(x / full((), 2**0.5)))",
    "full((2, 1, 1, 1), 0.5, x.dtype) * x * (1 + erf(x / math.sqrt(2)))",
    "x * sigmoid(1.702 * x)",
    "x - 0.5 * x * (1 - erf(x / math.sqrt(2)))",  # It is NaN at infinity.
    "0.5 * x * (1 + erf(x - x * (1 - 0.5**0.5)))",
    "(x - mean(x)) / sqrt(x.var(axis=-1, keepdims=True, correction=1) + 1e-5)",
    "(x - mean(x)) / (sqrt(x.var(axis=-1, keepdims=True)) + 1e-5)",
    "(x - mean(x)) / sqrt(x.var(axis=1, keepdims=True) + 1e-5)",
    "(x - x.mean(axis=1, keepdims=True)) / sqrt(x.var(axis=1, keepdims=True) + 1e-5)",
    "(x - mean(x)) / sqrt(mean(x * x) + 1e-5)",
    "(x - mean(x * 2)) / sqrt(x.var(axis=-1, keepdims=True) + 1e-5)",
    "(x - x.mean(axis=-1)[::-1, :, None]) / sqrt(x.var(axis=-1, keepdims=True))",
    "(x - x.sum(axis=-1, keepdims=True) / 7) / sqrt(x.var(axis=-1, keepdims=True))",
    "(x[0, :, :4] - x[0, :, :4].mean(axis=-1)) / sqrt(x[0, :, :4].var(axis=-1))",
    "((x - mean(x)) / sqrt(x.var(axis=-1, keepdims=True) + 1e-5), mean(x))",
    "(q - mean(q)) / sqrt(q.var(axis=-1, keepdims=True) + 1e-5)",  # It is not row-major.
    "softmax(q @ k.mT, axis=-2) @ v",
    "softmax((q @ k.mT + bias) * 0.3) @ v",
    "softmax(q @ k.mT * bias) @ v",
    "softmax((q * 1e-20) @ (k * 1e-20).mT * 1e20 * 1e20) @ v",
    "softmax(tanh(q @ k.mT)) @ v",
    "softmax(1 / (q @ k.mT)) @ v",
    "softmax(where(seen, q @ k.mT, bias)) @ v",
    "softmax(q @ k.mT * 1e30 * 1e-30) @ v",
    "softmax(q @ k.mT + seen) @ v",
    "softmax(q[:1] @ k[:1].mT + bias) @ v",
    "softmax(q @ k.mT).mT @ q",
    "softmax((q @ k.mT).astype(float16)).astype(float32) @ v",
    "softmax((q @ k.mT).astype(bool).astype(float32)) @ v",
    "(softmax(q @ k.mT) @ v, softmax(q @ k.mT))",
    "(softmax(q @ k.mT) * bias) @ v",
    "exp(q @ k.mT) / exp(q @ k.mT).sum(axis=-1, keepdims=True) @ v",
]


@pytest.mark.parametrize("formula", NEAR_MISSES)
def test_a_near_miss_is_left_alone(formula):
    assert not LAYERS & set(optimized(formula))


def test_a_size_is_not_taken_for_the_number_that_it_was():
    formula = "(x - x.sum(axis=-1, keepdims=True) / 8) / sqrt(x.var(axis=-1, keepdims=True))"
    assert optimized(formula) == ["layer_norm"]
    assert "layer_norm" not in optimized(formula, "symbolic")


def by_hand_layer_norm(x):
    return (x - mean(x)) / kr.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def assert_same(graph, f, *args):
    found, expected = graph(*args), f(*args)
    assert found.stride() == expected.stride()
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-5, 1e-5)


def names_in(graph):
    return [node.op.name for node in graph.nodes if not node.op.is_view]


@pytest.mark.parametrize("layer", [by_hand_layer_norm, by_hand_softmax])
@pytest.mark.parametrize(
    ("part", "size", "n"),
    [
        (lambda x, n: x[:n, :n], 4, 1),
        (lambda x, n: x[n + 1 :, n + 1 :], 4, 2),
        (lambda x, n: x[1:, 1:], 2, 2),
    ],
)
def test_an_example_of_one_element_does_not_hide_the_order_of_axes(layer, part, size, n):
    x = tensors((1, 1, 7, 1, 7))["x"][0]
    example = x[:size, :size].copy()
    for turn, is_found in (lambda x: x, True), (lambda x: x.T, False):

        def f(x, n, turn=turn):
            return layer(turn(part(x, n)))

        graph = kr.make_graph(f, "symbolic")(example, n).optimize()
        assert_same(graph, f, x, 3)
        assert (len(names_in(graph)) == 1) == is_found


def test_constants_that_decide_the_layout_are_not_taken_for_numbers():
    def f(x):
        half, root = (kr.full(x.shape, number, dtype=x.dtype) for number in (0.5, 0.5**0.5))
        return (half * x * (1 + kr.nn.erf(root * x)))[1]

    x = tensors((1, 1, 5, 1, 4))["x"][0]
    for example, is_found in (x, True), (x.T, False):
        graph = kr.make_graph(f)(example).optimize()
        assert_same(graph, f, example)
        assert ("gelu" in names_in(graph)) == is_found


@pytest.mark.parametrize("scale", [0.3, -0.3, 0])
@pytest.mark.parametrize("junk", [math.nan, INF, 3e38])
def test_a_hidden_key_may_hold_anything(junk, scale):
    def f(q, k, v, seen):
        return kr.nn.softmax(kr.where(seen, q @ k.mT * scale, -INF)) @ v

    q, k, v = (tensors((2, 3, 4, 5, 8))[name] for name in "qkv")
    k[:, :, 3] = junk
    seen = kr.arange(5) != 3
    expected = f(q, k, v, seen).numpy()
    assert np.isfinite(expected).all()
    graph = kr.make_graph(f)(q, k, v, seen).optimize()
    assert (ATTENTION in names_in(graph)) == (scale != 0)
    for found in graph(q, k, v, seen), SCOPE["attend"](q, k, v, seen, scale=scale):
        np.testing.assert_allclose(found.numpy(), expected, 1e-5, 1e-5)


# $ stands for the scaled scores.
MASKINGS = [
    "$",
    "$ + hiding",
    "$ + bias + hiding",
    "where(seen, $, -INF)",
    "where(seen, $, LOWEST)",
    "where(~seen, -1e9, $)",
    "where(seen, $, 0.5)",
    "where(lower(q, k), $, -INF)",
    "where(lower(q, k), $, -1e9)",
    "where(lower(q, k), $, LOWEST)",
    "where(lower(q, k), $, 1.0)",
    "where(lower(q, k), $, LOWEST) + hiding",
    "where(seen, $ + hiding, -1e4)",
    "where(~seen, -INF, where(lower(q, k), $, -1e9))",
]


def spoiled(names, rows):
    """Sets of arguments in which some queries, keys, values or masks are not ordinary."""
    clean = {name: x.copy() for name, x in tensors((1, 2, rows, rows + 3, 4)).items()}
    yield [clean[name] for name in names]
    places = [("q", 2), ("k", 0), ("k", -1), ("v", 0), ("v", -1), ("hiding", 2)]
    for (name, row), junk in itertools.product(places, [math.nan, INF, -INF, -1e12]):
        made = clean | {name: clean[name].copy()}
        made[name][0, 0, row, 1] = junk
        yield [made[name] for name in names]
    # Every score of a row is -inf, or lies far below any finite fill.
    for junk in -INF, -1e12:
        made = clean | {"q": clean["q"].copy(), "k": abs(clean["k"]) + 1}
        made["q"][0, 0, 2, 0] = junk
        yield [made[name] for name in names]


def assert_alike(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-4)


@pytest.mark.parametrize("softmax", ["softmax", "safe_softmax"])
@pytest.mark.parametrize("scale", ["0.3", "-0.3"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_recognised_attention_is_exact_where_numbers_are_not_finite(masking, scale, softmax):
    names, f = function(f"{softmax}({masking}) @ v".replace("$", f"q @ k.mT * {scale}"))
    cases = list(spoiled(names, 70))  # More rows than the kernel takes at once.
    graph = kr.make_graph(f)(*cases[0]).optimize()
    assert ATTENTION in names_in(graph) and "matmul" not in names_in(graph)
    on_mtia = graph.to("mtia")
    for args in cases:
        expected = f(*args)
        assert_alike(graph(*args), expected)
        assert_alike(on_mtia(*(x.to("mtia") for x in args)), expected)


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ("", "$"),
        ("hiding", "$ + hiding"),
        ("seen", "where(seen, $, -INF)"),
        ("is_causal=True", "where(lower(q, k), $, -INF)"),
        ("hiding, True", "where(lower(q, k), $ + hiding, -INF)"),
        ("seen, True, fill=-9.0", "where(lower(q, k) & seen, $, -9.0)"),
        ("is_causal=True, add_fill=True", "$ + where(lower(q, k), constant(0, q), -INF)"),
        ("seen, fill=-2.0, add_fill=True", "$ + where(seen, constant(0, q), -2.0)"),
        ("bias, bias=hiding", "$ + bias + hiding"),
        ("is_causal=True, bias=hiding", "where(lower(q, k), $, -INF) + hiding"),
    ],
)
def test_the_operator_is_its_formula_where_numbers_are_not_finite(options, scores, device):
    names, f = function(
        f"(ops.{ATTENTION}(q, k, v, {options}), safe_softmax({scores}) @ v)".replace(
            "$", "q @ k.mT / 2"
        )
    )
    for args in spoiled(names, 70):
        assert_alike(f(*(x.to(device) for x in args))[0], f(*args)[1])


def test_a_fill_is_rounded_as_the_scores_would_round_it():
    def f(q, seen):
        return kr.nn.softmax(kr.where(seen, q @ q.mT, -1e9)) @ q

    args = kr.ones((2, 2), kr.float16), kr.asarray([[True, False], [False, False]])
    graph = kr.make_graph(f)(*args).optimize()
    assert names_in(graph) == [ATTENTION] and kr.isnan(f(*args)[1]).all()
    assert_alike(graph(*args), f(*args))


def test_scores_may_be_divided_by_a_symbolic_zero():
    def f(q, n):
        return kr.nn.softmax(q @ q.mT / n) @ q

    q = kr.ones((2, 2))
    assert kr.isnan(kr.make_graph(f, "symbolic")(q, 2).optimize()(q, 0)).all()


@pytest.mark.parametrize(
    "formula",
    SPELLINGS["linear"][:2]
    + SPELLINGS["gelu"][:-1]
    + SPELLINGS["layer_norm"]
    + SPELLINGS["rms_norm"],
)
def test_other_layers_are_exact_where_numbers_are_not_finite(formula):
    names, f = function(f"({formula}, by_hand_softmax(x))")
    made = tensors((2, 1, 4, 1, 8))
    x = made["x"]
    x[0, :3, 1] = kr.asarray([INF, -INF, math.nan])
    x[1, 0], x[1, 1], x[1, 2], x[1, 3, 0] = INF, -INF, 2, 1e25
    args = [made[name] for name in names]
    for found, expected in zip(kr.make_graph(f)(*args).optimize()(*args), f(*args), strict=True):
        assert_alike(found, expected)


def test_the_longest_form_that_nothing_else_needs_is_taken():
    core = "(x - mean(x)) / sqrt(x.var(axis=-1, keepdims=True) + 1e-5)"
    assert optimized(f"({core} * g + h, {core})") == ["layer_norm", "multiply", "add"]
    assert optimized(f"{core} * g + x") == ["layer_norm", "add"]
    assert optimized("(x @ wt.T + b, x @ wt.T)") == ["linear", "add"]


def written_between(x, w, b):
    y = x @ w
    x += 1
    return y + b


def written_intermediate(x, w, b):
    y = x @ w
    y[0] *= 2
    return y + b


def written_constant(x, w, b):
    half = kr.full((), 0.5, dtype=x.dtype)
    half[...] += 1
    return half * x * (1 + kr.nn.erf(x / math.sqrt(2)))


def written_before_and_after(x, w, b):
    transposed = w.T.copy().T
    transposed[0] = 1
    y = x @ transposed + b
    y += 1
    return y


@pytest.mark.parametrize(
    "f", [written_between, written_intermediate, written_constant, written_before_and_after]
)
def test_writes(f):
    def args():
        return [tensors((2, 3, 4, 5, 8))[name] for name in "xwb"]

    graph = kr.make_graph(f)(*args()).optimize()
    np.testing.assert_allclose(graph(*args()).numpy(), f(*args()).numpy(), 1e-5, 1e-5)
    assert any(node.op.name in LAYERS for node in graph.nodes) == (f is written_before_and_after)


def test_a_captured_number_may_change():
    half, x = kr.asarray(0.5), kr.arange(4.0)
    graph = kr.make_graph(lambda x: half * x * (1 + kr.nn.erf(x / math.sqrt(2))))(x).optimize()
    half *= 2
    np.testing.assert_allclose(graph(x).numpy(), 2 * kr.nn.gelu(x).numpy())


def test_it_can_be_turned_off():
    names, f = function("x @ w + b")
    graph = kr.make_graph(f)(*(tensors([2] * 5)[name] for name in names))
    assert [node.op.name for node in graph.optimize(recognize=False).nodes] == ["matmul", "add"]
