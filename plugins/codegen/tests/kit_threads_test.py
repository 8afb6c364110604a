"""The conformance kit on PoCL, with the kernels that a GPU gets."""

from kit import check_quickly


def test_nothing_is_wrong():
    check_quickly("opencl")
