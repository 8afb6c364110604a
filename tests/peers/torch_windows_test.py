"""Convolutions, adaptive pooling and interpolation against PyTorch, on seeded random arguments."""

import random

import pytest
import torch
import torch.nn.functional as F

import keyrail as kr

# PyTorch's answer is computed in float64, so these are Keyrail's errors alone.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CALLS = 60


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice([torch.float64, *TOLERANCES])
        self.values = torch.Generator().manual_seed(seed)

    def tensor(self, *shape):
        x = torch.randn(shape, generator=self.values).to(self.dtype)
        return x.mT.contiguous().mT if x.ndim > 1 and self.random() < 0.3 else x

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def setting(self, rank, low, high):
        return self.choice([self.randint(low, high), self.ints(rank, low, high)])

    def signals(self, rank, channels, batches=((), (0,), (1,), (2,), (3,))):
        return self.tensor(*self.choice(batches), channels, *self.ints(rank, 1, 12 - 2 * rank))


def derivatives(function, grad, convert, args, twice):
    """The results, the gradients of a fixed mixture of the first, and maybe theirs."""
    inputs = [convert(x).requires_grad_() for x in args if isinstance(x, torch.Tensor)]
    rest = iter(inputs)
    results = function(*[next(rest) if isinstance(x, torch.Tensor) else x for x in args])
    results = list(results) if isinstance(results, tuple) else [results]

    def mixed(y):
        weights = torch.arange(torch.Size(y.shape).numel()).reshape(y.shape) % 7 / 4 - 0.5
        return (y * convert(weights.to(args[0].dtype))).sum()

    y = results[0]
    first = grad(mixed(y * y if twice else y), inputs, create_graph=twice)
    second = grad(sum(map(mixed, first)), inputs) if twice else []
    return [x.detach() for x in (*results, *first, *second)]


def agrees(name, args, device, widen=torch.Tensor.double):
    """False if both refuse the arguments."""
    dtype = args[0].dtype
    twice = widen(args[0]).dtype == dtype == torch.float64 and args[0].numel() > 0

    def ours():
        def convert(x):
            return kr.from_dlpack(x).to(device)

        return derivatives(getattr(kr.nn, name), kr.autograd.grad, convert, args, twice)

    try:
        expected = derivatives(
            getattr(F, name), torch.autograd.grad, lambda x: widen(x).detach(), args, twice
        )
    except RuntimeError:
        with pytest.raises(ValueError, match=r"does not fit|no result|output_padding"):
            ours()
        return False
    for actual, wanted in zip(ours(), expected, strict=True):
        actual = torch.from_dlpack(actual.to("cpu"))
        assert actual.dtype == (dtype if wanted.is_floating_point() else wanted.dtype)
        tolerance = max(TOLERANCES.get(x.dtype, 0) for x in (actual, wanted))
        scale = max([1, *wanted.abs().flatten().tolist()])
        torch.testing.assert_close(actual.to(wanted.dtype), wanted, rtol=0, atol=tolerance * scale)
    return True


def check(name, arguments, **options):
    valid = 0
    for seed in range(CALLS):
        args = arguments(Draw(seed))
        try:
            valid += agrees(name, args, "cpu" if seed % 4 else "mtia", **options)
        except BaseException as error:
            error.add_note(f"seed {seed}: {[getattr(arg, 'shape', arg) for arg in args]}")
            raise
    assert valid > CALLS / 3


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(rank):
    def arguments(d):
        groups, inputs, outputs = d.ints(3, 1, 3)
        x = d.signals(rank, groups * inputs)
        weight = d.tensor(groups * outputs, inputs, *d.ints(rank, 1, 4))
        bias = d.choice([None, d.tensor(groups * outputs)])
        steps = d.choice([(1, "same"), *[(d.setting(rank, 1, 4), d.setting(rank, 0, 3))] * 4])
        return x, weight, bias, *steps, d.setting(rank, 1, 2), groups

    check(f"conv{rank}d", arguments)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(rank):
    def arguments(d):
        groups, inputs, outputs = d.ints(3, 1, 3)
        x = d.signals(rank, groups * inputs, [(), (1,), (2,)])
        weight = d.tensor(groups * inputs, outputs, *d.ints(rank, 1, 5))
        bias = d.choice([None, d.tensor(groups * outputs)])
        stride, dilation = d.ints(rank, 1, d.choice([1, 2, 4, 4])), d.ints(rank, 1, 3)
        extra = [d.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        return x, weight, bias, stride, d.setting(rank, 0, 2), extra, groups, dilation

    check(f"conv_transpose{rank}d", arguments)


def test_an_infinity_reaches_only_the_results_of_its_taps():
    x, weight = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3)
    x[0, 0, 1, 2] = torch.inf
    y = kr.nn.conv_transpose2d(kr.from_dlpack(x), kr.from_dlpack(weight), stride=2)
    assert torch.equal(torch.from_dlpack(y), F.conv_transpose2d(x, weight, stride=2))
    y = kr.nn.adaptive_avg_pool2d(kr.from_dlpack(x), 3)
    assert torch.equal(torch.from_dlpack(y), F.adaptive_avg_pool2d(x, 3))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_pooling(rank):
    def arguments(d):
        sizes = [d.choice([n, n, None]) if rank > 1 else n for n in d.ints(rank, 1, 7)]
        return d.signals(rank, 2), d.choice([sizes, d.randint(1, 3)])

    def with_ties(d):
        x, sizes = arguments(d)
        return x.round(), sizes, True

    check(f"adaptive_avg_pool{rank}d", arguments)
    check(f"adaptive_max_pool{rank}d", with_ties)


def resizing(d, rank, mode, factors):
    x = d.signals(rank, 2, [(0,), (1,), (2,), (2,)])
    by_factor = d.choice([d.choice(factors), d.choices(factors, k=rank)])
    target = d.choice([(d.setting(rank, 1, 13), None), (None, by_factor)])
    corners = d.choice([None, False, True]) if mode.endswith(("linear", "cubic")) else None
    return x, *target, mode, corners, target[0] is None and d.random() < 0.3


@pytest.mark.parametrize(
    ("rank", "mode"),
    [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear"), (2, "area")],
)
def test_blending(rank, mode):
    # PyTorch's bicubic gradient ignores a factor that leaves the sizes as they are.
    factors = [1.0, 1.5, 1.7, 2.0, 2.3] if mode != "bicubic" else [1.0, 2.0, 2.3, 2.5]
    check("interpolate", lambda d: resizing(d, rank, mode, factors))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nearest(rank, mode):
    # If a factor leaves a size the same or doubled, PyTorch's kernels disagree with each other.
    # In float64 so do its results and its gradients.
    factors = [1.0, 2.0, 3.0, 3.3, 4.7]
    check("interpolate", lambda d: resizing(d, rank, mode, factors), widen=torch.Tensor.float)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_shrinking_by_a_factor(mode):
    x = torch.randn(1, 2, 97, generator=torch.Generator().manual_seed(0))
    for factor in 0.1, 0.3, 0.5, 0.7, 0.9:
        assert agrees("interpolate", (x, None, factor, mode), "cpu", torch.Tensor.float)
