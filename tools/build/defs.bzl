"""The rules that Keyrail's BUILD files use. docs/reference/build.md describes them."""

load(
    ":cc.bzl",
    _keyrail_cc_binary = "keyrail_cc_binary",
    _keyrail_cc_library = "keyrail_cc_library",
    _keyrail_cc_test = "keyrail_cc_test",
    _keyrail_plugin = "keyrail_plugin",
    _keyrail_python_extension = "keyrail_python_extension",
    _keyrail_shared_library = "keyrail_shared_library",
)
load(":python.bzl", _keyrail_py_binary = "keyrail_py_binary", _keyrail_py_test = "keyrail_py_test")
load(":staging.bzl", _keyrail_python_package = "keyrail_python_package")

keyrail_cc_binary = _keyrail_cc_binary
keyrail_cc_library = _keyrail_cc_library
keyrail_cc_test = _keyrail_cc_test
keyrail_plugin = _keyrail_plugin
keyrail_py_binary = _keyrail_py_binary
keyrail_py_test = _keyrail_py_test
keyrail_python_extension = _keyrail_python_extension
keyrail_python_package = _keyrail_python_package
keyrail_shared_library = _keyrail_shared_library
