"""Calling any plugin's operators: conversion by schema, results and errors."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keyrail as kr
from keyrail import _core

probe = kr.ops.probe


def shown(name, value):
    """What the kernel received for one argument."""
    default = probe.show()[1:-1].split(", ")
    place = probe.show.parameters.index(name)
    text = probe.show(**{name: value})[1:-1]
    before, after = ", ".join(default[:place]), ", ".join(default[place + 1 :])
    return text.removeprefix(before).removesuffix(after).strip(", ")


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, -(2**63), 2**64 - 1, 0.1, 1 - 2j, "", "é\0\udcff", ...),
        *(slice(0, None, 1), kr.bfloat16, kr.Device("cuda:1"), kr.ops.add.out),
        [[], [1, [None, "a"]], list(range(1000))],
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_any_value_comes_back(value):
    back = probe.echo(value)
    assert (back, type(back)) == (value, type(value))


def test_results():
    assert probe.echo_two((1, 2), b=np.float32(0.5)) == ([1, 2], 0.5)
    assert kr.ops.share_data(kr.ones(1)) is None


def test_opaque_objects_compare_by_identity():
    box, other = probe.new_box(1), probe.new_box(1)
    assert probe.echo(box) == box != other
    assert len({box, probe.echo(box), other}) == 2
    assert box.type_name == "box"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("i", np.uint8(3), "3"),
        ("i", kr.asarray(3), "3"),
        ("f", np.float32(0.25), "0.25"),
        ("f", 10**30, "1e+30"),
        ("b", np.True_, "True"),
        ("b", 2, "True"),
        ("ints", 3, "[3]"),
        ("ints", np.int64(3), "[3]"),
        ("ints", range(2), "[0, 1]"),
        ("ints", (np.int8(1), 2), "[1, 2]"),
        ("dtype", "int8", "int8"),
        ("dtype", float, "float64"),
        ("dtype", bool, "bool"),
        ("dtype", np.float16, "float16"),
        ("dtype", np.dtype("u4"), "uint32"),
        ("device", "cuda", "'cuda:0'"),
        ("number", np.complex64(1j), "(0.0+1.0j)"),
        ("number", kr.asarray(2.5), "2.5"),
        ("operand", True, "True"),
        ("operand", np.float64(1), "float64[]"),
        ("operand", [[1, 2]], "int64[1, 2]"),
        ("tensors", (np.ones(2), kr.ones(3)), "[float64[2], float64[3]]"),
        ("index", (1, None, ..., slice(1, None, -2)), "[1, None, ..., 1::-2]"),
        ("op", kr.ops.add, "add"),
    ],
)
def test_conversion(name, value, expected):
    assert shown(name, value) == expected


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: probe.show(1.0), TypeError, "probe::show: 'i' must be an integer, not 1.0"),
        (lambda: probe.show(True), TypeError, "must be an integer, not True"),
        (lambda: probe.show(None), TypeError, "must be an integer, not None"),
        (lambda: probe.show(2**63), OverflowError, "9223372036854775808"),
        (lambda: probe.show(f=1j), TypeError, "must be a real number"),
        (lambda: probe.show(b="no"), TypeError, "must be True or False, not 'no'"),
        (lambda: probe.show(s=b"a"), TypeError, "must be a string"),
        (lambda: probe.show(ints=[1, "a"]), TypeError, "each item of 'ints' must be an integer"),
        (lambda: probe.show(dtype=str), TypeError, "<class 'str'> is not a dtype"),
        (lambda: probe.show(device=0), TypeError, "a device is a Device or a string"),
        (lambda: probe.show(device="cpu\0"), ValueError, "holds a NUL"),
        (lambda: probe.show(number=kr.ones(2)), TypeError, r"not the tensor float64\[2\]"),
        (lambda: probe.show(operand=object()), TypeError, "an object of type object"),
        (lambda: probe.show(tensors=3), TypeError, "must be a list or a tuple"),
        (lambda: probe.show(op=kr.int8), TypeError, "must be an operator"),
        (lambda: probe.open_box(kr.ops.add), TypeError, "must be a plugin's object"),
        (lambda: probe.echo({}), TypeError, "cannot pass {}"),
        (lambda: probe.echo(2**64), OverflowError, "does not fit in 64 bits"),
        (lambda: probe.echo(endless()), ValueError, "nested more than"),
        (lambda: kr.add(1), TypeError, "add: the argument 'x2' is missing"),
        (lambda: kr.add(1, 2, 3), TypeError, "add: takes at most 2 positional arguments"),
        (lambda: kr.add(1, 2, x1=3), TypeError, "add: got two values for 'x1'"),
        (lambda: kr.sum([1], 0, float), TypeError, "sum: takes at most 2 positional"),
        (lambda: kr.ones(2).sum(0, 0), TypeError, "sum: takes at most 1 positional argument,"),
        (lambda: kr.ones(2).sum(axes=0), TypeError, "sum: has no argument named 'axes'"),
        (lambda: kr.ones(2).sum(1), kr.AxisError, "sum: .*1"),
        (lambda: kr.ops.add_(np.ones(2), 1), TypeError, "add_: 'x1' must be a tensor"),
        (lambda: kr.zeros(2**64), ValueError, "zeros: 'shape' cannot be as large"),
        (lambda: kr.zeros(-1), ValueError, "zeros: .*negative"),
        (lambda: kr.zeros(-(2**63)), ValueError, "zeros: "),
        (lambda: kr.zeros((1,) * 65), ValueError, "zeros: .*64"),
        (lambda: kr.empty(2**55), MemoryError, "empty: "),
        (lambda: kr.ones(2) + kr.ones(3), ValueError, r"add: .*\(2,\).*\(3,\)"),
        (lambda: kr.ones(2, device="toy") + np.ones(2), ValueError, "add: .*toy:0 and cpu"),
        (lambda: _core.event_done(probe.new_box(1)), TypeError, "expected a runtime event"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_exception_from_an_argument_passes_through():
    class Broken:
        def __index__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kr.zeros([Broken()])


def test_a_list_that_is_emptied_during_conversion():
    class Emptying:
        def __array__(self):
            tensors.clear()
            return np.zeros(1)

    tensors = [kr.ones(1), Emptying(), kr.ones(1)]
    assert kr.concat(tensors).tolist() == [1, 0, 1]


def test_each_error_code_has_its_class():
    classes = [RuntimeError, ValueError, TypeError, IndexError, kr.AxisError, OverflowError]
    classes += [ZeroDivisionError, MemoryError, BufferError, _core.LinAlgError, kr.PluginError]
    classes += [kr.DeviceError, kr.GuardError, kr.DataDependentError, NotImplementedError]
    classes += [RecursionError, OSError]
    for code, expected in [*enumerate(classes, 1), (999, RuntimeError), (-1, RuntimeError)]:
        with pytest.raises(expected, match=r"^probe::fail: as requested$") as caught:
            probe.fail(code)
        assert caught.type is expected
    assert kr.AxisError.__bases__ == np.exceptions.AxisError.__bases__


def test_long_calls_let_go_of_the_gil():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: probe.meet(), range(2))) == [True, True]


def test_operator_objects():
    add = kr.ops.add
    assert (add.name, add.plugin, add.parameters) == ("add", "ops", ("x1", "x2"))
    assert add.schema == "add(Operand x1, Operand x2) -> Tensor"
    assert "pointwise" in add.tags
    assert [op.mutates for op in (add, kr.ops.add_, add.out)] == [False, True, True]
    assert (add.is_view, kr.ops.slice.is_view) == (False, True)
    assert ("device", "cpu", "cpu") in add.kernels
    assert kr.ops["add.out"] is add.out is probe.echo(add.out)
    assert probe.echo.doc == "Gives it back."
    assert kr.ops.sum(kr.ones((2, 3)), 0, kr.int8, True).tolist() == [[2, 2, 2]]


def test_the_registry():
    assert {"add", "add.out", "probe", "probe::echo"} <= set(dir(kr.ops))
    assert probe.echo in list(probe)
    assert ("add" in kr.ops, "add" in probe, kr.ops.add in probe) == (True, False, False)
    for holder in (kr.ops, probe, kr.ops.add):
        assert not hasattr(holder, "nonesuch")
    with pytest.raises(KeyError):
        kr.ops["nonesuch"]


def test_dtypes_and_devices():
    assert (kr.complex64.name, kr.complex64.itemsize, kr.complex64.kind) == ("complex64", 8, "c")
    assert (str(kr.int8), repr(kr.int8)) == ("int8", "keyrail.int8")
    assert kr.float32 == np.float32 != kr.float64
    cuda = kr.Device("cuda")
    assert (str(cuda), repr(cuda), cuda.type, cuda.index) == (
        "cuda:0",
        "Device('cuda:0')",
        "cuda",
        0,
    )
    assert [cuda == label for label in ("cuda", "cuda:0", "cuda:1", "?", 0)] == [1, 1, 0, 0, 0]
    assert {"cuda:0": 1}[cuda] == 1
    for value in (kr.bool, cuda):
        assert pickle.loads(pickle.dumps(value)) is copy.deepcopy(value) is value
    with pytest.raises(ValueError, match="cuda:x"):
        kr.Device("cuda:x")
