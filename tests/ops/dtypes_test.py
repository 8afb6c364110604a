"""The data-type functions and the inspection API, against NumPy's and against the operators."""

from itertools import product

import numpy as np
import pytest

import keyrail as kr

INFO = kr.__array_namespace_info__()
NAMES = [*INFO.dtypes(), "float16"]
NUMBERS = [True, 1, 1.0, 1j]


def test_result_type_is_numpys():
    for operands in product([*NAMES, *NUMBERS], repeat=3):
        assert kr.result_type(*operands) == np.result_type(*operands), operands
    assert kr.result_type(kr.float16, np.float64(1), np.ones(2, np.int8)) is kr.float64


def test_result_type_is_what_operators_give():
    tensors = [kr.ones(1, dtype=name) for name in [*NAMES, "bfloat16"]]
    for a, b in product(tensors, [*tensors, *NUMBERS]):
        assert kr.result_type(a, b) is (a * b).dtype, (a, b)


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
def test_can_cast_is_numpys(casting):
    for pair in product(NAMES, repeat=2):
        assert kr.can_cast(*pair, casting) == np.can_cast(*pair, casting), pair


@pytest.mark.parametrize("name", NAMES[1:])
def test_limits_are_numpys(name):
    function = "iinfo" if "int" in name else "finfo"
    ours, theirs = getattr(kr, function)(kr.ones(1, dtype=name)), getattr(np, function)(name)
    assert ours._asdict() == {field: getattr(theirs, field) for field in ours._fields}


def test_limits_of_bfloat16():
    info = kr.finfo(kr.bfloat16)
    patterns = kr.asarray([0x7F7F, 0x0080, 0x0001, 0x3F81], kr.uint16).view(kr.bfloat16)
    assert [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps] == patterns.tolist()


@pytest.mark.parametrize("kind", ["bool", "integral", "numeric", ("real floating", "bool")])
def test_kinds_are_numpys(kind):
    assert INFO.dtypes(kind=kind) == np.__array_namespace_info__().dtypes(kind=kind)
    assert kr.isdtype(kr.bfloat16, kind) == np.isdtype(np.float16, kind)


def test_a_tensor_leads_to_the_namespace():
    x = kr.ones(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is kr
    assert x.to_device(INFO.default_device()) is x
    assert INFO.default_device() in INFO.devices()
    assert INFO.default_dtypes()["real floating"] is x.dtype


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "finfo: int8", lambda: kr.finfo(kr.int8)),
        (ValueError, "iinfo: bool", lambda: kr.iinfo(kr.bool)),
        (TypeError, "result_type: None", lambda: kr.result_type(kr.int8, None)),
        (ValueError, "result_type", kr.result_type),
        (ValueError, "isdtype: 'real'", lambda: kr.isdtype(kr.int8, ("integral", "real"))),
        (ValueError, "can_cast.*'wild'", lambda: kr.can_cast(kr.int8, kr.int8, "wild")),
        (ValueError, "1999", lambda: kr.ones(1).__array_namespace__(api_version="1999.12")),
        (ValueError, "to_device", lambda: kr.ones(1).to_device("cpu", stream=1)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
