"""Products by cuBLAS and convolutions by cuDNN, and what they leave to generated kernels."""

import numpy as np
import pytest
from plugins.cuda.tests.stand_in import counted, fail, numbers, on_gpu
from python_bridge.tests.support import output_of

import keyrail as kr

CUBLAS_NOT_SUPPORTED, CUDNN_NOT_SUPPORTED = 15, 3000

USE = """
    import keyrail as kr
    x = kr.asarray([[[1.0, 2.0], [3.0, 4.0]]], kr.float32, device="cuda")
    try:
        with kr.no_fallback():
            print((x @ x).tolist(), kr.nn.conv1d(x, x).tolist(), end=" ")
        print(*(kr.device_stats("cuda")[f"{name}_calls"] for name in ["cublas", "cudnn"]))
    except kr.DeviceError as error:
        print(error)
"""
ANSWERS = "[[[7.0, 10.0], [15.0, 22.0]]] [[[30.0]]]"


@pytest.fixture(autouse=True)
def with_no_fallback():
    with kr.no_fallback():
        yield


def compare(function, *arrays, **settings):
    """Whole numbers add up exactly in any order. Gives the device's counts."""
    operands = [on_gpu(array) for array in arrays]
    with counted() as counts:
        actual = function(*operands, **settings).numpy()
    expected = function(*map(kr.asarray, arrays), **settings).numpy()
    np.testing.assert_array_equal(actual, expected, strict=True)
    return counts


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
def test_products_go_to_cublas_as_their_operands_lie(dtype):
    a, b = numbers(2, 5, 3, dtype=dtype), numbers(4, 3, dtype=dtype)
    counts = compare(lambda a, b: a @ b.T, a, b)
    assert (counts["cublas_calls"], counts["generated_launches"]) == (1, 0)


def test_what_cublas_cannot_do_is_generated():
    assert compare(kr.matmul, numbers(5, 3, dtype=np.int32), numbers(3, dtype=np.int32))
    assert compare(kr.matmul, numbers(5, 0), numbers(0, 2))["cublas_calls"] == 0
    assert compare(kr.matmul, numbers(300, 1, 1, 2), numbers(2, 2, 2))["cublas_calls"] == 0
    fail("cublasGemmStridedBatchedEx_64", CUBLAS_NOT_SUPPORTED)
    assert compare(kr.nn.linear, numbers(5, 3), numbers(4, 3), numbers(4))["cublas_calls"] == 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_convolution_and_its_gradients_go_to_cudnn(dtype):
    def gradients(x, weight, bias):
        y = kr.nn.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 2), groups=2)
        settings = {"stride": (2, 1), "padding": (1, 2), "groups": 2}
        back = kr.ops.conv_transpose(y, weight, output_padding=(1, 0), **settings)
        return back, kr.ops.conv_weight_gradient(x, y, weight.shape, **settings)

    arrays = [numbers(*shape, dtype=dtype) for shape in [(2, 4, 6, 5), (6, 2, 3, 2), (6,)]]
    for i in range(2):
        assert compare(lambda *xs, i=i: gradients(*xs)[i], *arrays)["cudnn_calls"] == 3


@pytest.mark.parametrize(
    ("function", "image", "weight", "settings", "calls"),
    [
        (kr.nn.conv1d, (3, 9), (2, 3, 3), {"dilation": 2}, 1),
        (kr.nn.conv3d, (1, 2, 3, 4, 5), (2, 2, 2, 2, 2), {"padding": (1, 0, 1)}, 1),
        (kr.nn.conv2d, (1, 2, 6, 6), (2, 2, 3, 3), {"padding": (1, 0, 1, 0), "stride": 2}, 1),
        (kr.nn.conv2d, (1, 2, 6, 6), (2, 2, 3, 3), {"padding": (0, 1, 0, 1), "stride": 2}, 0),
        (kr.nn.conv2d, (0, 2, 6, 6), (2, 2, 3, 3), {}, 0),
    ],
)
def test_other_ranks_and_uneven_padding(function, image, weight, settings, calls):
    assert compare(function, numbers(*image), numbers(*weight), **settings)["cudnn_calls"] == calls


def test_operands_are_copied_to_where_cudnn_can_read_them():
    def convolve(x, weight):
        return kr.nn.conv2d(x[1:], weight.mT)

    assert compare(convolve, numbers(2, 1, 3, 3), numbers(2, 1, 2, 2))["cudnn_calls"] == 1


def test_what_cudnn_refuses_late_is_generated():
    fail("cudnnConvolutionForward", CUDNN_NOT_SUPPORTED)
    counts = compare(kr.nn.conv2d, numbers(1, 2, 4, 4), numbers(3, 2, 2, 2), numbers(3))
    assert counts["cudnn_calls"] == 0


@pytest.mark.parametrize(
    ("environment", "outcome"),
    [
        ({}, f"{ANSWERS} 1 1"),
        ({"KEYRAIL_CUDA_CUDNN": "none"}, f"{ANSWERS} 1 0"),
        ({"KEYRAIL_CUDA_CUBLAS": "none"}, f"{ANSWERS} 0 0"),
        ({"STAND_IN_VERSION": "12080", "STAND_IN_CUDNN_RUNTIME": "13000"}, f"{ANSWERS} 1 0"),
        ({"KEYRAIL_CUDA_CUBLAS": "/absent.so"}, "matmul: cannot open KEYRAIL_CUDA_CUBLAS"),
        ({"KEYRAIL_CUDA_CUDNN": "/absent.so"}, "conv1d: cannot open KEYRAIL_CUDA_CUDNN"),
    ],
)
def test_the_libraries_are_optional(environment, outcome):
    assert output_of(USE, **environment).startswith(outcome)
