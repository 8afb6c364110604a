"""Symbolic sizes as a Python program meets them."""

import copy
import gc
import math
import numbers
import pickle
import threading
from fractions import Fraction

import numpy as np
import pytest

import keyrail as kr

# For the programs below, which are text so that each names its own test.
NAMES = {"kr": kr, "np": np, "copy": copy, "math": math, "pickle": pickle, "Fraction": Fraction}


@pytest.fixture
def mode():
    with kr.fake_mode() as mode:
        yield mode


def text(sizes):
    return ", ".join(map(repr, sizes))


def added_guards(mode):
    return [guard for guard in mode.guards if not guard.endswith("] >= 2")]


# ---- Numbers


STAY_SYMBOLIC = [
    *(
        "n + 1",
        "3 - n",
        "n * n",
        "-n // 2",
        "-n % 4",
        "divmod(n, -2)",
        "n**2",
        "+n",
        "~n",
        "abs(n)",
    ),
    *("n / 2", "n**0.5", "0.5 * n", "n << 2", "n >> 1", "n & 3", "n > 3", "(n > 3) & (n < 9)"),
    *("math.ceil(n / 2)", "math.floor(n / 2)", "math.prod([n, n])", "sum([n, n])", "round(n)"),
    *("kr.sym_max(n, 9)", "kr.sym_min(n, 9)", "copy.deepcopy(n)", "math.trunc(n)"),
]
BECOME_PLAIN = [
    *("int(n)", "float(n)", "complex(n)", "list(range(n))", "[0] * n", "'abcdefgh'[n]", "hash(n)"),
    *("str(n)", "f'{n:03}'", "{7: 1}[n]", "n | 8", "n ^ 1", "1 << n", "pow(n, 2, 5)", "n + 1j"),
    *(
        "n * 2**70",
        "n * 2**62",
        "n * Fraction(1, 2)",
        "(-n) ** 0.5",
        "math.sqrt(n)",
        "round(n / 2)",
    ),
    *("n.bit_length()", "pickle.loads(pickle.dumps(n))", "np.sqrt(n)", "np.int8(2) * n"),
    *("np.ones(2, np.float32) * n", "n * np.ones(2, np.float32)", "np.array([n, 1])", "n.real"),
]


def run(expression, n):
    return eval(expression, NAMES | {"n": n})


@pytest.mark.parametrize("expression", STAY_SYMBOLIC)
def test_arithmetic_follows_python_with_no_guard(mode, expression):
    result, expected = run(expression, mode.symbolic(7, "n")), run(expression, 7)
    pairs = zip(result, expected, strict=True) if type(result) is tuple else [(result, expected)]
    for symbol, number in pairs:
        assert type(symbol) in (kr.SymInt, kr.SymBool, kr.SymFloat)
        assert repr(symbol.hint) == repr(number)
    assert mode.guards == []


@pytest.mark.parametrize("expression", BECOME_PLAIN)
def test_anything_else_gives_the_plain_answer_under_a_guard(mode, expression):
    assert repr(run(expression, mode.symbolic(7, "n"))) == repr(run(expression, 7))
    [guard] = mode.guards
    assert [n for n in range(1, 20) if run(guard, n)] == [7]


def test_symbols_pass_for_the_types_that_they_stand_for(mode):
    n = mode.symbolic(7, "n")
    assert isinstance(n, int)
    assert isinstance(n, numbers.Integral)
    assert isinstance(n, kr.SymInt)
    assert isinstance(n > 1, bool)
    assert isinstance(n / 1, float)
    assert not isinstance(n, bool | float)
    assert n not in (None, "7", 2**80)
    assert n < 2**64
    assert kr.result_type(kr.int8, n) == kr.int8
    assert mode.guards == []


def test_bad_arithmetic_raises_as_it_does_on_numbers(mode):
    zero = mode.symbolic(0, "zero")
    for expression in ("1 // n", "1 % n", "1 / n", "n**-1", "n // 0"):
        with pytest.raises(ZeroDivisionError):
            run(expression, zero)
    for expression in ("n + 'a'", "n < None", "(n / 2) & 1", "range(n / 2)", "kr.ones(n / 2)"):
        with pytest.raises(TypeError):
            run(expression, mode.symbolic(2, "n"))


def test_a_branch_records_one_guard_that_names_its_source(mode):
    x = mode.symbolic(kr.ones((6, 6)), "x.inner")
    rows, columns = x.shape
    assert repr(rows == columns) == "x.inner.shape[0] == x.inner.shape[1]"
    for _ in range(2):
        assert rows % 2 == 0
        assert not columns > 10
        assert columns < 20
    assert added_guards(mode) == ["x.inner.shape[0] % 2 == 0", "x.inner.shape[1] <= 10"]


def test_a_size_that_a_guard_has_fixed_is_a_plain_int(mode):
    x = mode.symbolic(kr.ones((6, 3)), "x")
    assert len(x) == 6
    assert text(x.shape) == "6, x.shape[1]"


def test_only_the_chosen_axes_from_two_up_are_symbolic(mode):
    assert text(mode.symbolic(kr.ones((0, 1, 2)), "x").shape) == "0, 1, x.shape[2]"
    y = mode.symbolic(kr.ones((3, 4), device="cuda"), "y", axes=-1)
    assert (text(y.shape), text(y.stride()), y.device) == ("3, y.shape[1]", "y.shape[1], 1", "cuda")
    with pytest.raises(kr.AxisError):
        mode.symbolic(y, "y", axes=[2])
    with pytest.raises(TypeError):
        mode.symbolic(3, "n", axes=0)
    with pytest.raises(TypeError):
        mode.symbolic(0.5, "n")


# ---- Operators


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        ("x[:, :1] + x[0]", "n, m"),
        ("kr.exp(x.T * n)", "m, n"),
        ("kr.concat([x, x[1:]])", "2 * n - 1, m"),
        ("kr.stack([x, x], axis=1).reshape(-1, 2)", "n * m, 2"),
        ("x.T.reshape(-1)", "n * m"),
        ("kr.concat([x[::2], x[1::2]])", "n, m"),
        ("x.reshape(m, n).T.contiguous()", "n, m"),
        ("x[1:-1, ::-2]", "n - 2, (m + 1) // 2"),
        ("x[:4, n - 2 :]", "min(n, 4), max(m - n + 2, 0)"),
        ("x[1:][2:][:-1, :9][:, :5]", "max(n - 4, 0), min(m, 5)"),
        ("x[n - 1, m // 2]", ""),
        ("x[1:].add_(x[:-1])", "n - 1, m"),
        ("x[::2, ::3].T.fill_(m)", "(m + 2) // 3, (n + 1) // 2"),
        ("x[kr.arange(n), 0]", "n"),
        ("x @ x.T", "n, n"),
        ("kr.arange(1.0, n + 1)", "n"),
        ("kr.asarray([n, m / 2])", "2"),
        ("kr.full((n,), m)", "n"),
        ("kr.tril(x, k=n) + kr.eye(n, m, k=m)", "n, m"),
        ("kr.roll(x, n, axis=1)", "n, m"),
        ("kr.repeat(x, m, axis=0)", "n * m, m"),
        ("kr.pad(x, [(n % 2, 1), (0, m)])", "n % 2 + n + 1, 2 * m"),
        ("kr.pad(x, 1, 'reflect')", "n + 2, m + 2"),
        ("kr.broadcast_arrays(x[:, :1], x[0])[0]", "n, m"),
        ("kr.meshgrid(x[0], x[:, 0])[0]", "n, m"),
        ("kr.einsum('ij,kj->ik', x, x)", "n, n"),
        ("kr.tensordot(x, x.T, 1)", "n, n"),
        ("kr.fft.fftshift(kr.fft.rfftn(x))", "n, m // 2 + 1"),
        ("kr.fft.fftfreq(n)", "n"),
        ("kr.linalg.pinv(x)", "m, n"),
        ("kr.linalg.norm(x, math.inf, axis=0)", "m"),
        ("kr.nn.rms_norm(x, x.shape)", "n, m"),
        ("kr.nn.batch_norm(x, x[0].copy(), x[0].copy(), training=True)", "n, m"),
        ("kr.nn.scaled_dot_product_attention(x, x, x, dropout_p=0.5, generator=rng)", "n, m"),
        ("rng.integers(n, size=m)", "m"),
        ("rng.permutation(n)", "n"),
        ("x.T.normal_(generator=rng)", "m, n"),
    ],
)
def test_everyday_programs_need_no_guard(mode, program, shape):
    x = mode.symbolic(kr.ones((5, 7)), "x")
    n, m = x.shape
    names = {"x": x, "n": n, "m": m, "rng": kr.random.default_rng(0)}
    result = eval(program, NAMES | names)
    expected = eval(f"[{shape}]", {"min": kr.sym_min, "max": kr.sym_max}, names)
    assert text(result.shape) == text(expected)
    assert added_guards(mode) == []


def test_a_guard_on_a_slice_reads_like_the_limit_that_it_is(mode):
    x, start = mode.symbolic(kr.ones(5), "x"), mode.symbolic(3, "start")
    total = kr.ones(40)[start : start + x.size] + x
    assert text(total.shape) == "x.shape[0]"
    assert added_guards(mode) == ["start >= 0", "x.shape[0] + start <= 40"]


def test_eagers_errors_are_raised_on_symbols_too(mode):
    x = mode.symbolic(kr.ones((5, 7)), "x")
    n = x.shape[0]
    with pytest.raises(ValueError, match=r"inner sizes x.shape\[1\] and x.shape\[0\] differ"):
        x @ x
    with pytest.raises(ValueError, match="overlaps itself"):
        x[0].unfold(0, 2, 1).add_(1)
    with pytest.raises(ValueError, match="outside its storage"):
        x.as_strided((n, n, n), (n * n, n, 1))
    with pytest.raises(IndexError):
        x[n]
    with pytest.raises(OverflowError):
        x.astype(kr.int8) + n * 100


# ---- Sizes that depend on data


def test_a_selection_has_a_bounded_size_that_is_usable(mode):
    x = kr.ones((5, 3))
    rows = x[x[:, 0] > 0]
    count = rows.shape[0]
    assert type(count) is kr.SymInt
    assert count.hint is None
    assert 0 <= count <= 5
    assert text((rows @ x.T + kr.arange(count)[:, None]).shape) == f"{count}, 5"
    assert text(kr.concat([rows, x]).T.reshape(-1).shape) == f"3 * {count} + 15"
    assert text(x[:count].add_(rows).shape) == f"{count}, 3"
    assert text(kr.nn.softmax(rows[::-1, 1:] * 2).shape) == f"{count}, 2"
    assert kr.einsum("ij,ik->jk", rows, kr.roll(rows, 1, axis=0)).shape == (3, 3)
    assert rows[rows[:, 0] > 0].shape[0] <= count
    assert mode.guards == []
    x[x[:, 0] > 0] = rows


@pytest.mark.parametrize("use", [bool, int, hash, range, lambda count: max(count, 3)])
def test_what_its_bounds_do_not_settle_raises(mode, use):
    count = kr.nonzero(kr.ones(5))[0].size
    with pytest.raises(kr.DataDependentError, match="comes from nonzero, at least 0, at most 5"):
        use(count)


def test_an_assumption_settles_later_branches(mode):
    x = mode.symbolic(kr.ones(9), "x")
    count = x[x > 0].size
    assert count <= x.size
    kr.assume(count >= 4)
    assert count > 1
    assert added_guards(mode) == ["u0 >= 4"]
    with pytest.raises(ValueError, match="too few"):
        kr.assume(count < 2, "too few")
    with pytest.raises(ValueError, match=r"x.shape\[0\] <= 5 does not hold"):
        kr.assume(x.size <= 5)


def test_an_assumption_on_plain_values_is_a_check():
    kr.assume(kr.ones(()) > 0)
    with pytest.raises(ValueError, match="assume"):
        kr.assume(3 < 2)


def test_an_integer_element_is_a_size_or_an_index(mode):
    x = kr.ones((5, 3))
    best = x[:, 0].argmax()
    element = best.item()
    assert type(element) is kr.SymInt
    assert x[best].shape == x[element].shape == (3,)
    assert x[:best].shape[0] <= 5
    assert text(kr.zeros(element).shape) == repr(element)
    assert 0 <= kr.ones((), dtype=kr.uint8).item() < 256


def test_a_selection_from_literals_has_its_real_size(mode):
    c = kr.asarray([1, 0, 2])
    assert c[c > 0].tolist() == [1, 2]


def test_the_manuals_example(mode):
    x = mode.symbolic(kr.empty((6, 8)), "x", axes=0)
    y = kr.concat([x, x[1:]]).reshape(-1, 4)
    assert y.shape[0] > 10
    assert text(y[::2].shape) == "2 * x.shape[0] - 1, 4"
    assert mode.guards == ["x.shape[0] >= 2", "x.shape[0] >= 4"]


# ---- Lifetime


def test_symbols_and_fakes_outlive_their_mode():
    with kr.fake_mode() as mode:
        x = mode.symbolic(kr.ones((5, 7)), "x")
    with kr.fake_mode():
        plain = kr.ones(4)
        inside = plain[plain > 0]
    n = x.shape[0]
    del mode
    gc.collect()
    assert text(kr.concat([x[x > 0], x[0]]).shape) == "x.shape[1] + u0"
    assert kr.concat([inside, plain[plain > 0]]).size <= 8
    del x
    assert kr.ones(n + 1).tolist() == [1] * 6


def test_the_variables_of_two_modes_do_not_mix():
    a, b = kr.fake_mode().symbolic(2, "a"), kr.fake_mode().symbolic(2, "b")
    with pytest.raises(RuntimeError, match="two different"):
        a + b


def test_one_fake_can_be_the_example_of_two_modes():
    with kr.fake_mode():
        example = kr.ones(4)
    for x in [kr.fake_mode().symbolic(example, name) for name in "ab"]:
        assert x.as_strided((x.size - 1,), (1,), 1).shape[0].hint == 3


def test_threads_share_a_modes_symbols():
    mode = kr.fake_mode()
    x = mode.symbolic(kr.ones(1000), "x")
    sizes = []

    def work():
        with mode:
            sizes.append([repr(x[i:].size) for i in range(200) if x.size > i])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sizes == [["x.shape[0]", *(f"x.shape[0] - {i}" for i in range(1, 200))]] * 4
