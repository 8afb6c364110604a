"""Quantized weights."""

import numpy as np

F32 = np.float32
DIVISORS = {4: [8, 7, 7.1, 7.8, 7.9, 8.1, 8.2, 8.3], 8: range(127, 119, -1)}
CODES = {4: (-8, 7), 8: (-127, 127)}


def quantize(x, bits=4, group_size=32):
    """With all eight proposals side by side, along a new first axis."""
    *rows, length = x.shape
    groups = x.astype(F32).reshape(1, *rows, length // group_size, group_size)
    peaks = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
    scales = abs(peaks) / np.array(DIVISORS[bits], F32).reshape(-1, *[1] * (x.ndim + 1))
    units = F32(128) / np.maximum(scales[0], F32(2**-20))
    scales[1:] = scales[1:].clip(2**-24, 65504)
    scales = scales.astype(np.float16).astype(F32)
    if bits == 4:
        scales = np.where(peaks > 0, -scales, scales)
    codes = np.rint(groups / np.where(scales == 0, F32(1), scales)).clip(*CODES[bits])
    errors = (((groups - codes * scales) * units) ** 2).astype(np.int64).sum(-1, keepdims=True)
    errors[1:] += 2 * group_size
    best = errors.argmin(0, keepdims=True)
    codes = np.take_along_axis(codes, best, 0).reshape(x.shape).astype(np.int8)
    if bits == 4:
        halves = (codes + 8).astype(np.uint8)
        codes = halves[..., 0::2] | halves[..., 1::2] << 4
    return [codes, np.take_along_axis(scales, best, 0)[0, ..., 0].astype(np.float16)]


def dequantize(codes, scales, bits, offsets=None, dtype=None):
    values = codes.astype(F32)
    if bits == 4:
        values = values.repeat(2, -1)
        values[..., 0::2], values[..., 1::2] = values[..., 0::2] % 16, values[..., 1::2] // 16
        values -= 8
    group_size = values.shape[-1] // max(scales.shape[-1], 1)
    values *= scales.astype(F32).repeat(group_size, -1)
    if offsets is not None:
        values += offsets.astype(F32).repeat(group_size, -1)
    return values.astype(dtype or F32)


def quantized_linear(input, codes, scales, bits, offsets=None, bias=None):
    dtype = input.dtype if bias is None else np.result_type(input, bias)
    product = input.astype(np.float64) @ dequantize(codes, scales, bits, offsets, np.float64).T
    result = product if bias is None else product + bias
    return result.astype(dtype if dtype.kind == "f" else np.result_type(dtype, F32))


REFERENCES = {f.__name__: f for f in (quantize, dequantize, quantized_linear)}
