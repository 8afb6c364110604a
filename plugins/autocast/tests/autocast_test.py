import threading

import pytest

import keyrail as kr
from keyrail import nn


def ones(*shape, dtype=kr.float32):
    return kr.ones(shape, dtype=dtype)


def program(x, w):
    y = x @ w
    image = x.reshape(1, 1, 4, 4)
    halves = y, nn.linear(y, w, w[0]), nn.conv2d(image, image), y * 2, nn.relu(y)
    halves += nn.scaled_dot_product_attention(x, x, y), kr.einsum("ij,jk->ik", x, w)
    wide = y.sum(), y.mean(0), y.var(), y.max(), kr.cumulative_sum(y, axis=0), nn.softmax(y)
    wide += nn.log_softmax(y), nn.layer_norm(y, w[0], None), x + 1, y + x
    return halves, wide


@pytest.mark.parametrize("half", [kr.float16, kr.bfloat16])
@pytest.mark.parametrize("way", ["eager", "mtia", "fake", "traced", "symbolic", "functional"])
def test_dtypes_are_the_same_in_every_mode(half, way):
    f, args = kr.autocast(half)(program), (ones(4, 4), ones(4, 4))
    expected = f(*args)
    if way == "mtia":
        args = [x.to("mtia") for x in args]
    elif way == "fake":
        args = list(map(kr.fake_mode().from_tensor, args))
    elif way == "functional":
        f = kr.functionalize(f)
    elif way == "symbolic":
        f = kr.make_graph(f, "symbolic")(*args)
    elif way == "traced":
        with kr.autocast(half):
            f = kr.make_graph(program)(*args)
    halves, wide = f(*args)
    assert {y.dtype for y in halves} == {half} and {y.dtype for y in wide} == {kr.float32}
    if way != "fake":
        assert halves[0].tolist() == expected[0][0].tolist()


def test_it_rounds_operands_and_spares_sums():
    with kr.autocast(kr.float16):
        assert (ones(1) * (1 + 2**-12) @ ones(1)).item() == 1
        assert ones(70_000, dtype=kr.float16).sum().item() == 70_000


def test_what_it_leaves_alone():
    x = ones(2, 2)
    with kr.autocast(kr.float16):
        assert (x @ x.to(kr.float64)).dtype == kr.float64
        assert (x.to(kr.int32) @ x.to(kr.int32)).dtype == kr.int32
        assert x.sum(dtype=kr.bfloat16).dtype == kr.bfloat16
        assert kr.matmul(x * (1 + 2**-12), x, out=ones(2, 2))[0, 0].item() > 2


def test_the_innermost_decides_and_other_threads_do_not_see_it():
    x, seen = ones(2, 2), []
    with kr.autocast(kr.float16):
        with kr.autocast(kr.bfloat16):
            seen.append((x @ x).dtype)
        with kr.autocast(enabled=False):
            seen.append((x @ x).dtype)
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        seen.append((x @ x).dtype)
    assert seen == [kr.bfloat16, kr.float32, kr.float32, kr.float16]


def test_gradients_have_the_parameters_dtype():
    w = ones(2, 2).requires_grad_()
    with kr.autocast(kr.bfloat16):
        (ones(3, 2) @ w).sum().backward()
    assert w.grad.dtype == kr.float32 and w.grad.tolist() == [[3, 3], [3, 3]]


def test_a_bad_dtype():
    with pytest.raises(ValueError, match="float16 or bfloat16, not float32"):
        kr.autocast(kr.float32)


def test_norms_are_float32_and_a_pseudo_inverse_keeps_its_precision():
    x = kr.asarray([[1.0, 0.3], [0.7, 2.1]], dtype=kr.float32)
    half, expected = x.astype(kr.float16), kr.linalg.pinv(x)
    with kr.autocast(kr.float16):
        assert {kr.linalg.vector_norm(half, ord=p).dtype for p in (0, 1, 2, 3)} == {kr.float32}
        assert kr.linalg.pinv(x).tolist() == expected.tolist()
        with kr.autocast(enabled=False):
            assert kr.linalg.vector_norm(half).dtype == kr.float16
