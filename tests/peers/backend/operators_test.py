"""The table of lowerings against eager PyTorch. It skips Dynamo where it can, which is slow."""

import ast

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, twin, with_gradients
from operator_cases import DATA_DEPENDENT, DIFFERENTIABLE, FORWARD_ONLY, RANDOM, TENSORS
from torch._functorch.aot_autograd import aot_function
from torch.utils._python_dispatch import TorchDispatchMode

import keyrail as kr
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
        results = first(list(args))
        for program in others:
            assert_same(program(list(args)), results)
        return results

    run._boxed_call = True
    return run


def check(expression, gradients, dynamic=False):
    function, names = function_of(expression)
    lowered = aot_function(
        function, on_each_device, decompositions=decompositions(), dynamic=dynamic
    )
    assert_same(outcome(lowered, names, gradients), outcome(function, names, gradients))


@pytest.mark.parametrize("expression", DIFFERENTIABLE)
def test_values_and_gradients(expression):
    check(expression, gradients=True)


@pytest.mark.parametrize("expression", FORWARD_ONLY)
def test_values(expression):
    check(expression, gradients=False)


@pytest.mark.parametrize("expression", [e for e in DIFFERENTIABLE if e.startswith(WITH_SYMBOLS)])
def test_symbolic_sizes(expression):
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
    ["byte.clamp(0, 300)", "char.masked_fill(flags, -200)", "torch.full_like(byte, 256)", "j**-1"],
)
def test_numbers_that_eager_refuses(expression):
    function, names = function_of(expression)
    with pytest.raises(RuntimeError, match=r"overflow|negative"):
        outcome(function, names, False)
    with pytest.raises((OverflowError, ValueError), match=r"out of bounds|negative"):
        outcome(aot_function(function, on_mtia, decompositions=decompositions()), names, False)


@pytest.mark.parametrize("expression", RANDOM)
def test_distributions(expression):
    draw = aot_function(function_of(expression)[0], on_mtia, decompositions=decompositions())
    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    mean, variance = RANDOM[expression]
    assert first.double().mean().item() == pytest.approx(mean, abs=0.1 * variance**0.5)
    assert first.double().var().item() == pytest.approx(variance, rel=0.15)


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
