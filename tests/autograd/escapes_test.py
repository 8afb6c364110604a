"""Values and memory that leave Keyrail while a gradient depends on them."""

import io
import math
import pickle
import threading

import numpy as np
import pytest

import keyrail as kr

READS = {
    "float": lambda x: float(x[0]),
    "math": lambda x: math.sin(x.sum()),
    "complex": lambda x: complex(x[0]).real,
    "item": lambda x: (x * 2).sum().item(),
    "tolist": lambda x: x.tolist()[0],
    "numpy": lambda x: x.numpy()[0],
    "numpy of a device": lambda x: x.to("mtia").numpy()[0],
    "asarray": lambda x: np.asarray(x)[0],
    "array of a list": lambda x: np.array([x[0], x[1]])[0],
    "assignment": lambda x: np.zeros(2).__setitem__(..., x) or 0.0,
    "buffer": lambda x: memoryview(x)[0],
    "dlpack": lambda x: np.from_dlpack(x)[0],
    "dlpack copy": lambda x: np.from_dlpack(x, copy=True)[0],
}
IMPLICIT = [READS[name] for name in ("asarray", "array of a list", "assignment", "buffer")]
EXPORTS = {
    "numpy": kr.Tensor.numpy,
    "asarray": kr.no_grad(np.asarray),
    "dlpack": np.from_dlpack,
    "detached": lambda x: x.detach().numpy(),
    "no_grad view": kr.no_grad(lambda x: x[::-1].numpy()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_only_what_kr_grad_differentiates_cannot_be_read(read):
    with pytest.raises(RuntimeError, match=r"kr\.grad is differentiating"):
        kr.grad(lambda x: x.sum() + read(x))(kr.ones(2))
    other = kr.ones(2).requires_grad_()
    if read in IMPLICIT:
        other = other.detach()
    for constant in (lambda x: x.detach(), lambda x: other * 1):
        scale = read(constant(kr.ones(2)))
        found = kr.grad(lambda x, constant=constant: x.sum() * read(constant(x)))(kr.ones(2))
        assert found.tolist() == [scale, scale]


@pytest.mark.parametrize(
    "convert",
    [
        *IMPLICIT,
        lambda w: np.sum([w, w]),
        lambda w: np.ones(2).dot(w),
        lambda w: np.ma.sum(np.ma.array(w)),
        lambda w: (np.ma.ones(2) * w).sum(),
        lambda w: np.array(w, np.float32).sum(),
    ],
)
def test_numpy_takes_no_recorded_tensor_for_a_constant(convert):
    w, written = kr.ones(2).requires_grad_(), kr.zeros(4)
    earlier_view = written[:2]
    written[:2] = w
    for x in (w, w * 1, earlier_view):
        with pytest.raises((RuntimeError, BufferError), match=r"detach\(\).*no_grad"):
            convert(x)
        assert convert(x.detach()) == kr.no_grad(convert)(x) == convert(x.numpy())


def test_explicit_reads_of_a_recorded_tensor_go_on():
    w = kr.asarray([1.0, 2.0]).requires_grad_()
    copies = [w, w.numpy(), np.from_dlpack(w), pickle.loads(pickle.dumps(w, 5))]
    assert [x.tolist() for x in copies] == [[1, 2]] * 4
    file = io.BytesIO()
    file.write(w)  # It asks for a buffer as MPI does.
    assert file.getvalue() == w.tobytes() == w.numpy().tobytes()


def test_an_inner_grad_does_not_free_the_outer_one():
    with pytest.raises(RuntimeError, match="differentiating"):
        kr.grad(lambda x: kr.grad(lambda y: y * float(x))(1.0))(2.0)
    with pytest.raises(RuntimeError, match="differentiating"):
        kr.grad(lambda x: x + float(kr.grad(lambda y: y * x)(1.0)))(2.0)


def test_a_read_that_was_allowed_excuses_no_later_one():
    w = kr.ones(()).requires_grad_()

    def f(x):
        y = w * 2
        assert float(y) == float(y * 1) == 2
        with pytest.raises(RuntimeError, match="differentiating"):
            kr.grad(lambda z: z * float(z))(y)
        y *= x
        for _ in range(2):
            with pytest.raises(RuntimeError, match="differentiating"):
                float(y)
        return y

    assert kr.grad(f)(1.0).item() == 2


def test_another_thread_cannot_read_it_either():
    def read(x):
        with pytest.raises(RuntimeError, match="differentiating"):
            float(x)
        refused.append(True)

    def f(x):
        thread = threading.Thread(target=read, args=(x * 2,))
        thread.start()
        thread.join()
        return x

    refused = []
    kr.grad(f)(1.0)
    assert refused


def test_reads_that_lose_nothing_go_on():
    def f(x):
        seen.extend([bool(x), int(x), round(x), f"{x:.1f}", str(x), kr.allclose(x, 2.5)])
        with kr.no_grad():
            seen.append(float(x))
        kept.append(x * 2)
        return x * x

    seen, kept = [], []
    assert kr.grad(f)(2.5).item() == 5
    assert seen == [True, 2, 2, "2.5", "2.5", True, 2.5]
    assert float(kept[0]) == 5


def test_a_list_of_tensors_keeps_their_histories():
    for make in (kr.asarray, kr.array):
        found = kr.grad(lambda x, make=make: make([[x[0] * 3, 1], x], kr.float32).sum())(kr.ones(2))
        assert found.tolist() == [4, 1]


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_write_to_a_saved_result_is_noticed(export):
    w = kr.zeros(2).requires_grad_()
    y = kr.exp(w)
    array = export(y)
    y.sum().backward(retain_graph=True)
    assert w.grad.tolist() == [1, 1]
    array[0] = 5
    del array
    export(y)  # A later export does not take the new values for the saved ones.
    with pytest.raises(RuntimeError, match=r"exp needs its result.*through an array"):
        y.sum().backward()


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_so_is_one_through_an_earlier_export(export):
    w = kr.ones(2).requires_grad_()
    array = export(w)
    array[:] = 3
    (w * w).sum().backward()
    assert w.grad.tolist() == [6, 6]
    loss = (w * w).sum()
    array[1] = 4
    with pytest.raises(RuntimeError, match="through an array"):
        loss.backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda w, a: w * a,
        lambda w, a: a @ w,
        lambda w, a: np.multiply(a, w),
        lambda w, a: w[a],
        lambda w, a: kr.take(w, a),
        lambda w, a: np.dot(a.view(float), w) * 0 + w,
        lambda w, a: np.einsum("i,i", a.view(float), w) * 0 + w,
        lambda w, a: kr.vecdot(w, a.view(float)) * 0 + w,
    ],
)
def test_so_is_one_to_an_array_that_was_only_an_operand(use):
    w, array = kr.ones(2).requires_grad_(), np.array([1, 1])
    loss = use(w, array).sum()
    loss.backward(retain_graph=True)
    assert w.grad.sum().item() == 2
    array[0] = 0
    with pytest.raises(RuntimeError, match="through an array"):
        loss.backward()


def test_so_is_one_to_saved_indices():
    w, places = kr.ones(3).requires_grad_(), kr.asarray([0, 1])
    loss = w.take(places).sum()
    places.numpy()[0] = 2
    with pytest.raises(RuntimeError, match="through an array"):
        loss.backward()


@pytest.mark.parametrize("part", [np.s_[1], np.s_[:, 2], np.s_[::-2, 1::2], np.s_[2, 3, ...]])
def test_exactly_the_saved_elements_count(part):
    table = kr.ones((3, 4))
    array, saved = table.numpy(), np.zeros((3, 4), bool)
    saved[part] = True
    loss = (table[part].T * kr.ones(()).requires_grad_()).sum()
    for place in np.ndindex(3, 4):
        array[place] = 2
        if saved[place]:
            with pytest.raises(RuntimeError, match="through an array"):
                loss.backward(retain_graph=True)
        else:
            loss.backward(retain_graph=True)
        array[place] = 1
