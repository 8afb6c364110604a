"""Statistics, the less usual layers and random draws, against eager PyTorch."""

import math
import re

import pytest
import torch
from comparing import assert_same, compiled, twin, with_gradients, without_dynamo
from operator_cases import TENSORS, floats, lines
from operators_test import NAMES, on_cpu, on_each_device
from scipy import special

F = torch.nn.functional
generator = torch.Generator().manual_seed(1)
nan = math.nan
INPUTS = TENSORS | {
    "ties": torch.tensor([[2.0, 1, 2, 1, 0], [0, 3, 3, 3, 0], [2, 1, 2, 1, 0], [2, 1, 2, 0, 5]]),
    "holes": torch.tensor([[nan, 1, 4, nan, 2], [nan, nan, nan, nan, nan], [0, 3, 0, -1, 3]]),
    "space": torch.randn(2, 2, 3, 2, 3, generator=generator),
    "pixels": torch.randint(256, (1, 3, 19, 9), dtype=torch.uint8, generator=generator),
    "samples": torch.rand(2, 4, 3, generator=generator),
    "logits": torch.randn(6, 3, 4, generator=generator),
    "spelled": torch.tensor([[1, 1, 2], [3, 2, 0], [2, 2, 2]]),
    "steps": torch.tensor([6, 4, 3]),
    "letters": torch.tensor([3, 2, 3]),
    "parts": torch.tensor([[2, 0, 3], [1, 3, 1], [0, 5, 0]]),
    "far": torch.tensor([[0, 1e20], [0, 1e-30], [3e38, -1e38], [3e38, 3e38], [1e-44, 1e-40]]),
}

DIFFERENTIABLE = lines("""
    ties.mode(), ties.mode(0, True), s.mode(), holes.nanmedian(1), holes.nanmedian(0, True),
        x.nanmedian()
    [torch.segment_reduce(holes, r, lengths=parts, axis=1) for r in ("max", "min", "mean", "prod")]
    torch.segment_reduce(ties, "sum", offsets=steps.flip(0) - 2, initial=2),
        torch.segment_reduce(ties, "prod", offsets=steps.flip(0) - 2, initial=2)
    x.cov(), x.cov(correction=2, fweights=rows, aweights=v.detach().abs()), x.corrcoef()
    F.interpolate(image, (3, 9), mode="bilinear", antialias=True),
        F.interpolate(image, (1, 4), mode="bicubic", antialias=True, align_corners=True),
        F.interpolate(image, scale_factor=(0.45, 1.7), mode="bicubic", antialias=True)
    F.grid_sample(volume, space, align_corners=False),
        F.grid_sample(volume, space, "nearest", "reflection", True)
    F.grid_sample(image, grid, "bicubic", "reflection", False)
    F.fractional_max_pool2d(image, (2, 3), (4, 2), None, True, samples.detach()[..., :2]),
        F.fractional_max_pool3d(volume, 2, (3, 1, 2), None, True, samples.detach())
    F.ctc_loss(logits, spelled, [6, 4, 3], [3, 2, 3], zero_infinity=True),
        F.ctc_loss(logits, spelled[0], [6, 0, 5], [2, 0, 1], 3, "none")
""")
FORWARD_ONLY = lines("""
    torch.histogram(x, 4), torch.histogram(odd, 5, range=(-2.5, 2.5)), torch.histogram(s, 2),
        torch.histogram(x, v.sort()[0], weight=y, density=True)
    torch.histogramdd(cube[..., :2], [2, 3], weight=cube[..., 2], density=True)
    torch.hash_tensor(cube, [0, 2]).long(), torch.hash_tensor(i, 0, keepdim=True).long()
    torch.histc(x * 0 + 1.7e9, 5), torch.histc(x * 0, 4)
    [F.interpolate(pixels, (4, 14), mode=m, antialias=True) for m in ("bilinear", "bicubic")]
""")
DATA_DEPENDENT = lines("""
    rows.bincount(), rows.bincount(v, 7), byte.bincount(), rows[:0].bincount(minlength=2)
    ties.unique(return_inverse=True, return_counts=True, dim=0), ties.unique(dim=1),
        ties.unique_consecutive(return_inverse=True, return_counts=True),
        ties[:2].unique_consecutive(return_counts=True, dim=-1)
    F.ctc_loss(logits, spelled, steps, letters, zero_infinity=True)
""")
REFUSED = lines("""
    i[0].bincount()
    (rows * 0 + (2**63 - 1)).bincount()
    torch.histogram(odd, 3)
    torch.segment_reduce(ties, "sum", lengths=steps)
    torch.segment_reduce(ties, "sum", lengths=j)
    F.ctc_loss(logits, spelled, [7, 4, 3], [3, 2, 3])
    F.ctc_loss(logits, spelled[0], [6, 4, 3], [1, 1, 0])
    torch.poisson(x)
    torch.histogram(x, 3, range=(1.0, 0.0))
    torch.histogram(x, 3, weight=v)
    torch.histogram(x, v[:1])
    x.cov(fweights=j)
""")


def outcome(expression, wrap=lambda f: f, gradients=False):
    names = sorted(name for name in INPUTS if name in re.findall(r"(?<![.\w])\w+", expression))
    function = eval(f"lambda {', '.join(names)}: ({expression})", dict(NAMES))
    inputs = [twin(INPUTS[name], gradients) for name in names]
    return with_gradients(wrap(function)(*inputs), inputs)


def lowered(function, compiler=on_each_device, **options):
    return without_dynamo(function, compiler, **options)


@pytest.mark.parametrize("expression", DIFFERENTIABLE + FORWARD_ONLY)
def test_values_and_gradients(expression):
    gradients = expression in DIFFERENTIABLE
    assert_same(outcome(expression, lowered, gradients), outcome(expression, gradients=gradients))


@pytest.mark.parametrize("expression", DATA_DEPENDENT)
def test_sizes_that_depend_on_data(expression):
    gradients = "ctc_loss" in expression
    ours = outcome(expression, lambda f: compiled(f, "mtia", fullgraph=True), gradients)
    assert_same(ours, outcome(expression, gradients=gradients))


@pytest.mark.parametrize("expression", REFUSED)
def test_what_eager_refuses_is_refused(expression):
    with pytest.raises(RuntimeError):
        outcome(expression)
    with pytest.raises(RuntimeError, match=r"negative|finite|outside|cover only|rate must|needs"):
        outcome(expression, lambda f: compiled(f, fullgraph=True))


def test_spreads_have_the_range_of_eagers():
    expression = "torch.std_mean(far, 1), (far.std(1, keepdim=True) * 0 + far * 1e-19).var(1)"
    ours = outcome(expression, lowered)
    torch.testing.assert_close(ours, outcome(expression), rtol=1e-5, atol=3e-45)


def test_one_graph_of_ctc_loss_serves_every_length():
    def loss(x, targets, steps, letters):
        return F.ctc_loss(x.log_softmax(2), targets, steps, letters)

    graphs = []
    fast = compiled(loss, graphs=graphs, dynamic=True, fullgraph=True)
    for length in 9, 300:
        x = floats(length, 3, 4).double().requires_grad_()
        args = x, INPUTS["spelled"], length - torch.arange(3), INPUTS["letters"].clone()
        assert_same(with_gradients(fast(*args), [x]), with_gradients(loss(*args), [x]))
    assert len(graphs) == 2


def test_one_graph_antialiases_any_size():
    def shrink(x):
        return F.interpolate(x, (3, 4), mode="bicubic", antialias=True)

    graphs = []
    fast = compiled(shrink, graphs=graphs, dynamic=True, fullgraph=True)
    for size in 7, 40:
        x = floats(2, 3, size, size + 2).requires_grad_()
        assert_same(with_gradients(fast(x), [x]), with_gradients(shrink(x), [x]))
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "zeros"), ("nearest", "zeros"), ("bilinear", "border")]
)
def test_a_nan_in_grid_sample_goes_where_eagers_does(mode, padding):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners=False)

    first_is_nan = floats(2, 1, 3, 3)
    first_is_nan[0, 0, 0, 0] = nan
    grid = torch.tensor([[0.9, 0.9], [3, 3], [nan, 0.5], [0, math.inf]]).expand(2, 1, 4, 2)
    assert_same(lowered(sample)(first_is_nan, grid), sample(first_is_nan, grid))


def test_one_graph_searches_rows_of_any_length():
    def search(bounds, x):
        return torch.searchsorted(bounds, x), torch.searchsorted(bounds, x, right=True)

    graphs = []
    fast = compiled(search, "mtia", graphs=graphs, dynamic=True, fullgraph=True)
    for length in 9, 200_000:  # Comparing every pair of the longer would take 80 GB.
        bounds, x = (floats(2, length + extra).mul(3).round() for extra in (0, 4))
        x[0, :3] = torch.tensor([nan, -math.inf, -0.0])
        assert_same(fast(bounds.sort()[0], x), search(bounds.sort()[0], x))
    assert len(graphs) == 1


@pytest.mark.parametrize("shape", [[200_000], [2, 200_000]])
def test_multinomial_draws_many_of_many_classes(shape):
    weights = torch.tensor([0, 1e38, 3e38, 0]).repeat(math.prod(shape) // 4).reshape(shape)
    drawn = lowered(lambda x: x.multinomial(shape[-1], True), on_cpu)(weights)
    assert drawn.shape == weights.shape
    assert (weights.gather(-1, drawn) > 0).all()
    assert (drawn % 4 == 2).double().mean() == pytest.approx(0.75, abs=0.01)
    assert drawn.double().mean() / shape[-1] == pytest.approx(0.5, abs=0.01)


def test_operators_that_only_eager_mode_calls():
    aten, x, labels = torch.ops.aten, INPUTS["x"], torch.tensor([[3, 0, -1, 1], [-1] * 4, [2] * 4])
    is_label = aten.multilabel_margin_loss_forward(x, labels, 0)[1]

    def gradients(x, v, image, labels, is_label):
        shapes = [7, 6], [2, 4, 3, 4]
        return [
            aten.multi_margin_loss_backward(v[0], x, labels[:, 0].abs(), 2, 0.7, v, 1),
            aten.multi_margin_loss_backward(v[:3], x, labels[:, 0].abs(), 1, 1, None, 0),
            aten.multilabel_margin_loss_backward(v[:3], x, labels, 0, is_label),
            aten.upsample_bicubic2d_backward(image, *shapes, True),
            aten.upsample_nearest2d_backward(image, *shapes, 2.4, None),
        ]

    args = x, INPUTS["v"], INPUTS["image"], labels, is_label
    assert_same(lowered(gradients)(*args), gradients(*args))


def test_dirichlet_refuses_a_negative_concentration():
    with pytest.raises(RuntimeError, match="must not be negative"):
        compiled(lambda a: torch._sample_dirichlet(a), fullgraph=True)(torch.tensor([-0.5, 1]))


def test_rrelu_has_the_gradient_of_the_slopes_that_it_drew():
    x = floats(500).requires_grad_()
    y = lowered(lambda x: F.rrelu(x, 0.1, 0.3, training=True), on_cpu)(x)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert_same(y, x * slopes)
    assert (slopes[x > 0] == 1).all()


def test_a_reparameterized_draw_keeps_its_quantile():
    """PyTorch only approximates these slopes, so they are checked against SciPy's quantiles."""
    values = torch.tensor([0.1, 0.7, 3, 40, 2000], dtype=torch.float64)
    a, b, q = torch.cartesian_prod(values, values, values.new_tensor([0.01, 0.3, 0.6, 0.99])).T
    for quantile, slope in [
        (
            lambda a: special.gammaincinv(a.numpy(), q.numpy()),
            lambda x, a, _: torch._standard_gamma_grad(a, x),
        ),
        (
            lambda a: special.betaincinv(a.numpy(), b.numpy(), q.numpy()),
            lambda x, a, b: torch._dirichlet_grad(x, a, a + b) * (1 - x),
        ),
    ]:
        below, x, above = (torch.from_numpy(quantile(a * f)) for f in (0.99999, 1, 1.00001))
        expected = (above - below) / (a * 2e-5)
        inside = abs(x - 1) > 1e-3  # Nearer to 1, float32 has too few digits of a beta variate.
        for dtype, tolerance in (torch.float64, 1e-4), (torch.float32, 2e-3):
            ours = lowered(slope, on_cpu)(*(each[inside].to(dtype) for each in (x, a, b)))
            torch.testing.assert_close(ours.double(), expected[inside], rtol=tolerance, atol=0)


def test_other_backends_still_leave_ctc_loss_to_pytorch():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Dynamic shape operator"):
        outcome(DATA_DEPENDENT[-1], lambda f: torch.compile(f, backend="eager", fullgraph=True))


def everywhere(value):
    return torch.full((20000,), float(value))


DRAWS = {
    **{f"poisson {r}": lambda r=r: torch.poisson(everywhere(r)) for r in (0.3, 9.9, 10, 1e6)},
    **{
        f"binomial {n} {p}": lambda n=n, p=p: torch.binomial(everywhere(n), everywhere(p))
        for n, p in [(3, 0.4), (25, 0.6), (1e6, 0.2)]
    },
    **{f"gamma {a}": lambda a=a: torch._standard_gamma(everywhere(a)) for a in (0.05, 1, 1e4)},
    "dirichlet": lambda: torch._sample_dirichlet(torch.tensor([0.3, 2, 5]).expand(20000, 3))[:, 0],
    "sparse dirichlet": lambda: torch._sample_dirichlet(torch.full((20000, 2), 0.01))[:, 0] > 0.6,
    "cauchy": lambda: everywhere(0).cauchy_(1, 2),
    "geometric": lambda: everywhere(0).geometric_(0.2),
    "log_normal": lambda: everywhere(0).log_normal_(0.5, 0.3),
    "random": lambda: everywhere(0).random_(-3, 4) + everywhere(0).char().random_(),
    "random floats": lambda: everywhere(0).random_(),
    "rrelu": lambda: F.rrelu(everywhere(-1), training=True),
    "complex normal": lambda: torch.view_as_real(everywhere(0).cfloat().normal_(1, 2)).prod(1),
    "complex uniform": lambda: torch.view_as_real(everywhere(0).cfloat().uniform_(1, 2)).prod(1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_distributed_as_eagers(name):
    """By the two-sample Kolmogorov-Smirnov test, at a level of 1e-4."""
    ours, theirs = (f().double().sort()[0] for f in (lowered(DRAWS[name], on_cpu), DRAWS[name]))
    points = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, points) - torch.searchsorted(theirs, points)
    assert gaps.abs().max() / len(ours) < math.sqrt(math.log(2e4) / len(ours))
