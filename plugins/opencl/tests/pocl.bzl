"""Tests that run the device `opencl` on PoCL."""

load("//tools/build:defs.bzl", "keyrail_py_test")

_LOADER = "@pocl//:libOpenCL.so.1"

def pocl_test(name, threads = None, data = [], env = {}, **kwargs):
    """As keyrail_py_test.

    Args:
      name: The test's name.
      threads: If given, kernels have a GPU's form, with that many threads in a group.
      data: As for keyrail_py_test.
      env: As for keyrail_py_test.
      **kwargs: As for keyrail_py_test.
    """
    settings = {"KEYRAIL_OPENCL_LOADER": "$(rootpath %s)" % _LOADER}
    if threads:
        settings["KEYRAIL_OPENCL_THREADS"] = str(threads)
    keyrail_py_test(name = name, data = data + [_LOADER], env = settings | env, **kwargs)
