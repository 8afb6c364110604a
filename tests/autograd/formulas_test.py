"""Every operator's first and second derivatives, against finite differences on its samples."""

import functools
import re

import numpy as np
import pytest
from tests.ops.drawn import draw

import keyrail as kr

FOURIER = {"fft", "ifft", "rfft", "irfft"}
FACTORISATIONS = {"cholesky", "eig", "eigh", "eigvals", "eigvalsh", "qr", "svd", "svdvals"}
FACTORISATIONS |= {"try_cholesky", "try_solve", "lu_factor", "ldl_factor", "householder_qr"}
MORE_ARGUMENTS = {"ldl_solve": [kr.eye(2), kr.asarray([1, 2])], "pivoted_lstsq": [kr.eye(2), 0.0]}
FACTORISATIONS |= MORE_ARGUMENTS.keys()
SPECIAL = {"airy_ai", "bessel", "gammainc", "orthogonal_polynomial", "zeta"}
# They reinterpret bytes, replace a storage, or hand values to the host.
NOT_FUNCTIONS = {"view_dtype", "view_bytes", "resize_", "resize_as_", "set_", "read_data"}
# They read no values, or take only constants.
NOT_FUNCTIONS |= {"empty_like", "zeros_like", "ones_like", "full_like", "imag", "literal"}
# Tests of their own say how far these can be differentiated.
NOT_FUNCTIONS |= {"ctc_loss", "ctc_loss_gradient", "random_gamma"}
# Scales cannot be float64, which finite differences need. tests/ops/quantized_test.py and
# float8_test.py have their gradients.
NOT_FUNCTIONS |= {"quantize", "dequantize", "quantized_linear", "scaled_matmul"}
CALLS = 10
STEP = 1e-6


def is_derived(op):
    return "." in op.name or (op.name.endswith("_") and op.name[:-1] in kr.ops)


PLAIN = [op for op in kr.ops if op.plugin == "ops" and "::" not in op.name and not is_derived(op)]
NO_DERIVATIVE = FOURIER | FACTORISATIONS | SPECIAL
DIFFERENTIABLE = [op for op in PLAIN if op.name not in NO_DERIVATIVE | NOT_FUNCTIONS]


def tensors_in(value):
    if isinstance(value, kr.Tensor):
        return [value]
    return [x for item in value for x in tensors_in(item)] if type(value) in (list, tuple) else []


def floats_in(value):
    return [x for x in tensors_in(value) if x.dtype.kind == "f"]


def capacity(x):
    reach = sum(max(0, (size - 1) * step) for size, step in zip(x.shape, x.stride(), strict=True))
    return x.storage_offset() + reach + 1


class Call:
    """A sample as a scalar function of the float64 storages of its floating-point tensors."""

    def __init__(self, op, args, form=None):
        self.op, self.args, self.form = op, args, form
        self.sizes = [
            capacity(x) + (200 if op.name == "as_strided" else 0) for x in floats_in(args)
        ]

    def results(self, *storages):
        rest = iter(storages)
        device = storages[0].device

        def rebuild(arg):
            if isinstance(arg, kr.Tensor) and arg.dtype.kind == "f":
                return (next(rest) * 1).as_strided(arg.shape, arg.stride(), arg.storage_offset())
            if isinstance(arg, kr.Tensor):
                return arg.to(device).copy()
            if isinstance(arg, kr.DType) and arg.kind == "f":
                return kr.float64
            return [rebuild(item) for item in arg] if type(arg) is list else arg

        args = rebuild(list(self.args))
        if self.form is None:
            result = self.op(*args)
            return args[0] if self.op.mutates else result
        if self.form.name.endswith(".out"):
            with kr.no_grad():
                args.insert(0, kr.zeros_like(self.op(*args)))
        return self.form(*args)

    def __call__(self, *storages):
        total = kr.zeros((), device=storages[0].device)
        for y in floats_in(self.results(*storages)):
            weights = kr.cos(kr.arange(y.size, dtype=kr.float64, device=y.device)).reshape(y.shape)
            total = total + (weights * y * (1 + 0.1 * y)).sum().to(total.device)
        return total

    def gradient(self, *storages):
        return kr.grad(self, range(len(storages)))(*storages)


def dot(xs, ys):
    return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))


def slope(f, point, direction):
    """None where `f` is not smooth enough for differences to tell."""
    moved = [[x + t * v for x, v in zip(point, direction, strict=True)] for t in (-STEP, 0, STEP)]
    below, at, above = [f(*each).item() for each in moved]
    central = (above - below) / (2 * STEP)
    smooth = abs(above - 2 * at + below) / STEP < 1e-3 * (1 + abs(central))
    return central if smooth and abs(at) < min(1e9, 1e3 * (1 + abs(central))) else None


def valid_samples(op):
    """The arguments and results of those that take floats, and are small."""
    for args, error, _ in draw(op):
        if error is None and floats_in(args) and max(x.size for x in tensors_in(args)) <= 3000:
            try:
                results = op(*args)
            except (TypeError, ValueError):  # Some are drawn with no regard to the rule.
                continue
            yield args, args[0] if op.mutates else results


@functools.cache
def calls_of(op):
    """Some (call, point) whose results are finite, and real floating-point ones."""
    rng = np.random.default_rng(0)
    found = []
    for args, _ in valid_samples(op):
        call = Call(op, args)
        if max(call.sizes) > 20000 or any(x.dtype.kind == "c" for x in tensors_in(args)):
            continue
        for low, high in [(-2, 2), (0.1, 0.9), (1.1, 2)]:
            point = [kr.asarray(rng.uniform(low, high, size)) for size in call.sizes]
            try:
                results = call.results(*point)
            except ValueError:  # Such as a view beyond the storage that it was given here.
                break
            if not floats_in(results) or any(x.dtype.kind == "c" for x in tensors_in(results)):
                break
            if max(x.size for x in floats_in(results)) < 20000 and kr.isfinite(call(*point)):
                found.append((call, point))
                break
    # Samples vary most in their dtypes, which are all float64 here, so take one of each kind first.
    kinds = {}
    for call, point in found:
        kind = re.sub(r"float\d+", "", str([describe(arg) for arg in call.args]))
        kinds.setdefault(kind, []).append((call, point))
    chosen = [each[i] for i in range(CALLS) for each in kinds.values() if i < len(each)]
    return chosen[: max(CALLS, min(len(kinds), 6 * CALLS))]


def describe(arg):
    if isinstance(arg, kr.Tensor):
        return arg.dtype.kind, min(arg.ndim, 3), arg.size == 0
    return [describe(item) for item in arg] if type(arg) is list else arg


def check(call, point, rng):
    """Returns the sizes of the first and second derivatives that it could compare."""
    direction, other = ([kr.asarray(rng.normal(size=n)) for n in call.sizes] for _ in range(2))

    def along_other(*storages):
        return dot(call.gradient(*storages), other)

    sizes = []
    for f in (call, along_other):
        expected = slope(f, point, direction)
        if expected is None:
            break
        actual = dot(kr.grad(f, range(len(point)))(*point), direction).item()
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5), (len(sizes) + 1, call.args)
        sizes.append(abs(actual))
    return sizes


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_derivatives_match_finite_differences(op):
    """It fails for an operator that takes floats to floats, and cannot be differentiated."""
    rng = np.random.default_rng(1)
    compared = [check(call, point, rng) for call, point in calls_of(op)]
    if not compared:
        assert not any(floats_in(results) for _, results in valid_samples(op))
        assert op.attribute("derivative") is None
        return
    twice = [sizes for sizes in compared if len(sizes) == 2]
    assert len(twice) > 0.7 * len(compared)
    is_flat = op.name in {"floor", "ceil", "trunc", "round", "sign", "floor_divide"}
    assert is_flat or any(min(sizes) > 0 for sizes in twice)


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_every_form_device_and_mode_gives_the_same_gradient(op):
    forms = [kr.ops[name] for s in ("_", ".out", ".pure") if (name := op.name + s) in kr.ops]
    for call, point in [each for each in calls_of(op) if floats_in(each[0].args)[0].size > 1][:2]:
        expected = call.gradient(*point)
        ways = {"mtia": lambda *xs, call=call: call.gradient(*[x.to("mtia") for x in xs])}
        ways["functional"] = kr.functionalize(call.gradient)
        if op.name != "repeat" and not op.name.startswith("unique"):  # Their sizes depend on data.
            ways["traced"] = kr.make_graph(ways["functional"])(*point)
        for form in forms:
            try:
                made = Call(op, call.args, form).results(*point)
            except (TypeError, ValueError):  # The result does not fit the first argument.
                continue
            if made.shape == call.results(*point).shape and made.dtype == kr.float64:
                ways[form.name] = Call(op, call.args, form).gradient
        for name, way in ways.items():
            for actual, wanted in zip(way(*point), expected, strict=True):
                np.testing.assert_allclose(actual.numpy(), wanted.numpy(), 1e-7, 1e-9, err_msg=name)


@pytest.mark.parametrize("name", sorted(FOURIER | FACTORISATIONS))
def test_the_rest_raise_when_a_gradient_reaches_them(name):
    x = kr.asarray([[2.0, 1.0], [1.0, 3.0]]).requires_grad_()
    y = tensors_in(kr.ops[name](x, *MORE_ARGUMENTS.get(name, [])))[0]
    with pytest.raises(NotImplementedError, match=f"cannot differentiate {name}|complex gradients"):
        abs(y).sum().backward()


@pytest.mark.parametrize("name", sorted(SPECIAL))
def test_special_functions_raise_when_a_gradient_reaches_them(name):
    x, op = kr.asarray(2.0).requires_grad_(), kr.ops[name]
    with pytest.raises(NotImplementedError, match=f"cannot differentiate {name}"):
        op(*[x] * (2 if "x2" in op.schema else 1)).backward()


def test_ctc_loss_has_a_first_derivative_and_refuses_a_second():
    rng = np.random.default_rng(1)
    steep = 0
    for call, point in calls_of(kr.ops.ctc_loss):
        direction = [kr.asarray(rng.normal(size=n)) for n in call.sizes]
        actual = dot(call.gradient(*point), direction).item()
        assert actual == pytest.approx(slope(call, point, direction), rel=1e-4, abs=1e-5)
        if actual != 0:
            steep += 1
            with pytest.raises(NotImplementedError, match="cannot differentiate ctc_loss_gradient"):
                kr.grad(lambda x, call=call: call.gradient(x)[0].sum())(*point)
    assert steep > 0


def test_a_gamma_draw_raises_when_a_gradient_reaches_it():
    with pytest.raises(NotImplementedError, match="cannot differentiate random_gamma"):
        kr.ops.random_gamma(kr.asarray([0, 0]), kr.ones(2).requires_grad_()).sum().backward()


def test_a_float_seen_as_another_dtype_raises():
    with pytest.raises(NotImplementedError, match="cannot differentiate view_dtype"):
        kr.ones(2).requires_grad_().view(kr.float32).sum().backward()


INF = float("inf")
CORNERS = [
    (kr.abs, [0.0], [0]),
    (kr.nn.relu, [0.0], [0]),
    (kr.max, [3.0, 1.0, 3.0], [0.5, 0, 0.5]),
    (lambda x: kr.maximum(x[0], x[1]), [1.0, 1.0], [0.5, 0.5]),
    (lambda x: kr.clip(x, 0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
    (kr.prod, [2.0, 0.0, 3.0], [0, 6, 0]),
    (kr.prod, [0.0, 0.0, 3.0], [0, 0, 0]),
    (kr.cumulative_prod, [2.0, 0.0, 3.0], [1, 8, 0]),
    (kr.std, [1.0, 1.0], [0, 0]),
    (lambda x: x**0, [0.0], [0]),
    (lambda x: x[0] ** x[1], [0.0, 2.0], [0, 0]),
    (lambda x: kr.hypot(x[0], x[1]), [0.0, 0.0], [0, 0]),
    (lambda x: kr.logaddexp(x[0], x[1]), [-INF, -INF], [0.5, 0.5]),
    (lambda x: kr.nn.cross_entropy(x, kr.asarray(0)), [0.0, 0.0, -INF], [-0.5, 0.5, 0]),
    (lambda x: kr.nn.max_pool2d(x.reshape(1, 2, 2), 2), [1.0, 1.0, 1.0, 1.0], [1, 0, 0, 0]),
    (lambda x: kr.nn.scaled_dot_product_attention(*[x[None]] * 3, x[None] < 0), [1.0], [0]),
    (lambda x: kr.nn.embedding([0, 1, 1], x[:, None], padding_idx=-2), [1.0, 2.0], [0, 2]),
    (lambda x: kr.nn.embedding([0, 1, 1], x[:, None], scale_grad_by_freq=True), [1.0, 2.0], [1, 1]),
    (lambda x: kr.nn.embedding([0], x[:, None], max_norm=0.5), [1.0, 2.0], [1, 0]),
]


@pytest.mark.parametrize(("f", "point", "expected"), CORNERS)
def test_corners(f, point, expected):
    assert kr.grad(lambda x: f(x).sum())(kr.asarray(point)).tolist() == expected


@pytest.mark.parametrize("dtype", [kr.float16, kr.bfloat16, kr.float32])
def test_a_gradient_has_its_tensors_dtype_and_device(dtype):
    x = kr.ones(70000, dtype=dtype, device="mtia").requires_grad_()
    scale = kr.asarray(1024.0).requires_grad_()
    (x.mean() * scale).backward()
    assert (x.grad.dtype, x.grad.device) == (dtype, "mtia:0")
    assert (scale.grad.dtype, scale.grad.device, scale.grad.item()) == (kr.float64, "cpu", 1)
    assert x.grad[5].item() == pytest.approx(1024 / 70000, rel=0.01)


def test_dropout_uses_the_same_mask_after_its_generator_has_moved_on():
    x = kr.ones(100).requires_grad_()
    y = kr.nn.dropout(x, 0.5, generator=kr.random.default_rng(0))
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()


def test_running_statistics_get_no_history():
    mean, variance = kr.zeros(2), kr.ones(2)
    kr.nn.batch_norm(kr.eye(2).requires_grad_(), mean, variance, training=True)
    assert not mean.requires_grad and not variance.requires_grad
