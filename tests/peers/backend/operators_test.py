"""The table of lowerings against eager PyTorch. It skips Dynamo where it can, which is slow."""

import ast

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, twin, with_gradients, without_dynamo
from operator_cases import DATA_DEPENDENT, DIFFERENTIABLE, FORWARD_ONLY, RANDOM, REFUSED, TENSORS
from torch.utils._python_dispatch import TorchDispatchMode

import keyrail as kr
import keyrail.torch
from keyrail.torch._decompositions import decompositions
from keyrail.torch._program import Program
from keyrail.torch._table import LOWERINGS

NAMES = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "n": 4000}
# These have the most arithmetic on sizes.
WITH_SYMBOLS = (
    "F.conv2d",
    "F.conv_transpose1d",
    "F.avg_pool2d(image, 3",
    "x.scatter(0",
    "(x.t() * 2)",
)


def function_of(expression):
    used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    names = sorted(used & TENSORS.keys())
    return eval(f"lambda {', '.join(names)}: ({expression})", dict(NAMES)), names


def outcome(function, names, gradients):
    inputs = [twin(TENSORS[name], gradients) for name in names]
    return with_gradients(function(*inputs), inputs)


def on_each_device(module, _):
    first, *others = (Program(module, kr.Device(device), (), None) for device in DEVICES)

    def run(args):
        with kr.no_fallback():  # Or PyTorch might be compared with itself.
            results = first(list(args))
        for program in others:
            assert_same(program(list(args)), results)
        return results

    run._boxed_call = True
    return run


def check(expression, gradients, dynamic=False):
    function, names = function_of(expression)
    lowered = without_dynamo(function, on_each_device, dynamic=dynamic)
    assert_same(outcome(lowered, names, gradients), outcome(function, names, gradients))


@pytest.mark.parametrize("expression", DIFFERENTIABLE)
def test_values_and_gradients(expression):
    check(expression, gradients=True)


@pytest.mark.parametrize("expression", FORWARD_ONLY)
def test_values(expression):
    check(expression, gradients=False)


@pytest.mark.parametrize("expression", [e for e in DIFFERENTIABLE if e.startswith(WITH_SYMBOLS)])
def test_symbolic_sizes(expression):
    if "trace()" in expression and torch.__version__ < (2, 12):
        pytest.skip("PyTorch 2.11 cannot trace that gradient with symbolic sizes")
    check(expression, gradients=True, dynamic=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("expression", DATA_DEPENDENT)
def test_sizes_and_numbers_that_depend_on_data(expression, device):
    function, names = function_of(expression)
    graphs = []
    whole = compiled(function, device, graphs, fullgraph=True)
    for flip in False, True:
        inputs = [TENSORS[name] for name in names]
        inputs = [~x if flip and x.dtype == torch.bool else x for x in inputs]
        assert_same(whole(*inputs), function(*inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "expression",
    ["char.masked_fill(flags, -200)", "torch.full_like(byte, 256)", "j**-1"],
)
def test_numbers_that_eager_refuses(expression):
    function, names = function_of(expression)
    with pytest.raises(RuntimeError, match=r"overflow|negative"):
        outcome(function, names, False)
    with pytest.raises((OverflowError, ValueError), match=r"out of bounds|negative"):
        outcome(without_dynamo(function, on_mtia), names, False)


@pytest.mark.parametrize("expression", ["byte.clamp(0, 300)", "byte.clamp(-5, 100)"])
def test_bounds_that_the_dtype_cannot_hold(expression):
    """By its release, PyTorch refuses them, ignores them or wraps them around."""
    function, names = function_of(expression)
    try:
        outcome(function, names, False)
    except RuntimeError:
        with pytest.raises(OverflowError, match="out of bounds"):
            check(expression, gradients=False)
    else:
        check(expression, gradients=False)


@pytest.mark.parametrize("expression", REFUSED)
def test_what_eager_refuses_is_refused(expression):
    function, names = function_of(expression)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        outcome(function, names, False)
    for compiler in on_cpu, on_mtia:
        lowered = without_dynamo(function, compiler)
        with pytest.raises((RuntimeError, IndexError)) as ours:
            outcome(lowered, names, False)
        assert not isinstance(ours.value, keyrail.torch.UnsupportedError)
        if eager.type is torch.linalg.LinAlgError:
            assert isinstance(ours.value, eager.type)


@pytest.mark.parametrize("device", DEVICES)
def test_values_are_checked_at_each_call(device):
    def function(table, rows, divisor):
        return table.index_select(0, rows) // divisor

    graphs, table = [], torch.arange(4)
    whole = compiled(function, device, graphs)
    assert whole(table, torch.tensor([3]), torch.tensor(2)).tolist() == [1]
    with pytest.raises(IndexError, match="index -1 is out of range"):
        whole(table, torch.tensor([-1]), torch.tensor(2))
    with pytest.raises(RuntimeError, match="division by zero"):
        whole(table, torch.tensor([3]), torch.tensor(0))
    assert whole(table, torch.tensor([3]), torch.tensor(1)).tolist() == [3]
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda n: torch.arange(3) // n.item(), 2, 0),
        pytest.param(
            *(lambda n: torch.nn.functional.one_hot(n, 3), 2, -1),
            marks=pytest.mark.xfail(torch.__version__ < (2, 14), reason="it traces no check"),
        ),
        (lambda n: torch.full((3,), n.item(), dtype=torch.int8), 2, 300),
    ],
)
def test_numbers_from_data_are_checked(function, good, bad):
    whole = compiled(function, fullgraph=True)
    assert_same(whole(torch.tensor(good)), function(torch.tensor(good)))
    with pytest.raises(RuntimeError, match=r"by zero|out of bounds|overflow|must be non-negative"):
        whole(torch.tensor(bad))


def test_dtypes_are_checked_when_sizes_depend_on_data():
    with pytest.raises(RuntimeError, match="same dtype"):
        compiled(lambda x, y: x[x[:, 0] > 0] @ y.t(), fullgraph=True)(
            TENSORS["x"], TENSORS["double"]
        )


def test_an_exported_program_cannot_divide_a_float_by_zero():
    class Reciprocal(torch.nn.Module):
        def forward(self, x):
            return x * (1 / x.item())

    graph = keyrail.torch.from_exported(torch.export.export(Reciprocal(), (torch.tensor(2.0),)))
    assert graph(kr.full((), 4, kr.float32)).item() == 1
    with pytest.raises(ZeroDivisionError):
        graph(kr.zeros((), kr.float32))


def test_results_have_eagers_strides_unless_the_program_has_read_others():
    def rolled(x):
        return x.roll(1, 0)

    def by_its_own_strides(x):
        y = x.roll(1, 0)
        return y.as_strided(y.shape, y.stride()) * 1

    x = TENSORS["last"]
    assert compiled(rolled)(x).stride() == rolled(x).stride()
    assert_same(compiled(by_its_own_strides)(x), by_its_own_strides(x))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_images_of_bytes_are_resized_exactly(mode):
    class Resize(torch.nn.Module):
        def forward(self, x):
            sizes = [{"size": (11, 4)}, {"size": (7, 13), "align_corners": True}]
            resize = torch.nn.functional.interpolate
            return [resize(x, mode=mode, **size) for size in [*sizes, {"scale_factor": 1.7}]]

    x = torch.randint(256, (2, 3, 7, 9), dtype=torch.uint8)
    assert_same(compiled(Resize())(x), Resize()(x))
    graph = keyrail.torch.from_exported(torch.export.export(Resize(), (x,)))
    assert_same([torch.from_dlpack(y) for y in graph(kr.from_dlpack(x))], Resize()(x))


def test_an_exported_program_is_checked_too():
    class Product(torch.nn.Module):
        def forward(self, x, y):
            return x @ y

    program = torch.export.export(Product(), (TENSORS["x"], TENSORS["double"].t()))
    with pytest.raises(RuntimeError, match="same dtype"):
        keyrail.torch.from_exported(program)


@pytest.mark.parametrize("expression", RANDOM)
def test_distributions(expression):
    draw = without_dynamo(function_of(expression)[0], on_mtia)
    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    mean, variance = RANDOM[expression]
    assert first.double().mean().item() == pytest.approx(mean, abs=0.1 * variance**0.5)
    assert first.double().var().item() == pytest.approx(variance, rel=0.15)


def on_cpu(module, _):
    return Program(module, kr.Device("cpu"), (), None)


def on_mtia(module, _):
    return Program(module, kr.Device("mtia"), (), None)


def core_operators():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    paths = (name.partition(".") for namespace, _, name in names if namespace == "aten")
    found = (getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in paths)
    # Functionalization turns those that write into those that do not.
    return {op for op in found if torch.Tag.core in op.tags and not op._schema.is_mutable}


def is_composite(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def test_all_of_core_aten_is_covered():
    core = core_operators()
    assert len(core) > 180
    assert None not in LOWERINGS, "a lowering names an operator that PyTorch lacks"
    known = LOWERINGS.keys() | decompositions().keys()
    assert [op for op in core - known if not is_composite(op)] == []


def test_the_cases_use_all_of_core_aten():
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **(kwargs or {}))

    for expression in [*DIFFERENTIABLE, *FORWARD_ONLY, *DATA_DEPENDENT, *RANDOM]:
        with Recorder():
            outcome(*function_of(expression), gradients=expression in DIFFERENTIABLE)
    unused = [str(op) for op in core_operators() - seen if not is_composite(op)]
    assert [name for name in unused if not name.startswith("aten.sym_")] == []
