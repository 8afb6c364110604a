"""Rules that run Python in a pinned environment, with the staged `keyrail` package importable."""

load(":staging.bzl", "PythonPackageInfo")

_ENVIRONMENTS = ["toolchain", "peers", "language", "mpi", "old_numpy"]

# MPICH's launcher then uses the loopback interface, and its ranks shared memory.
_ONE_MACHINE = {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm"}

def _quote(word):
    return "'%s'" % word.replace("'", "'\\''")

def _in_runfiles(path):
    return '"$root"/' + _quote(path)

def _is_test(file):
    return file.basename.endswith("_test.py") or file.basename.startswith("test_")

def _launch(ctx, arguments, working_directory):
    imports = [ctx.attr.package[PythonPackageInfo].import_root] if ctx.attr.package else []
    imports += [ctx.label.package, ""]
    env = {"PYTHONPATH": ":".join([_in_runfiles(folder) for folder in imports])}
    if ctx.files.plugins:
        plugins = [_in_runfiles(file.short_path) for file in ctx.files.plugins]
        env["KEYRAIL_PLUGIN_PATH"] = ":".join(plugins) + '"${KEYRAIL_PLUGIN_PATH:+:$KEYRAIL_PLUGIN_PATH}"'
    if ctx.file.compiler:
        env["CXX"] = _in_runfiles(ctx.file.compiler.short_path)
    for name, value in ctx.attr.env.items():
        env[name] = _quote(ctx.expand_location(value, ctx.attr.data))

    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = launcher,
        is_executable = True,
        substitutions = {
            "%arguments%": " ".join(arguments),
            "%environment%": " ".join(["%s=%s" % item for item in env.items()]),
            "%python%": _in_runfiles(ctx.file.python.short_path),
            "%working_directory%": working_directory,
            "%workspace%": ctx.workspace_name,
        },
    )
    files = ctx.files.srcs + ctx.files.data + ctx.files.plugins + ctx.files.compiler + [ctx.file.python]
    needed = ctx.attr.data + ([ctx.attr.package] if ctx.attr.package else [])
    runfiles = ctx.runfiles(files).merge_all([t[DefaultInfo].default_runfiles for t in needed])
    return [DefaultInfo(executable = launcher, runfiles = runfiles)]

def _binary_impl(ctx):
    main = _in_runfiles(ctx.file.main.short_path)
    return _launch(ctx, [main], '"${BUILD_WORKING_DIRECTORY:-.}"')

def _test_impl(ctx):
    tests = [_quote(file.short_path) for file in ctx.files.srcs if _is_test(file)]
    if not tests:
        fail("srcs has no file named *_test.py or test_*.py")
    pytest = [
        "-m pytest -p no:cacheprovider",
        '${XML_OUTPUT_FILE:+--junitxml="$XML_OUTPUT_FILE"}',
        '${TESTBRIDGE_TEST_ONLY:+-k "$TESTBRIDGE_TEST_ONLY"}',
    ]
    return _launch(ctx, pytest + tests, '"$root"')

_ATTRS = {
    "compiler": attr.label(allow_single_file = True),
    "data": attr.label_list(allow_files = True),
    "env": attr.string_dict(),
    "package": attr.label(providers = [PythonPackageInfo]),
    "plugins": attr.label_list(allow_files = True),
    "python": attr.label(allow_single_file = True),
    "srcs": attr.label_list(allow_files = True),
    "_launcher": attr.label(default = ":python_launcher.sh", allow_single_file = True),
}

_python_binary = rule(
    implementation = _binary_impl,
    attrs = _ATTRS | {"main": attr.label(mandatory = True, allow_single_file = [".py"])},
    executable = True,
)

_python_test = rule(implementation = _test_impl, attrs = _ATTRS, test = True)

def _define(rule, environment = "toolchain", package = "//python_bridge:keyrail", env = {}, tags = [], **kwargs):
    if environment not in _ENVIRONMENTS:
        fail("environment is one of %s, not %r" % (_ENVIRONMENTS, environment))

    # Being manual keeps `//...` from setting up the other environments.
    peers = [] if environment == "toolchain" else ["manual", "peers"]
    rule(
        python = select({
            "//tools/build:asan": "@toolchain//:python_under_asan",
            "//conditions:default": "@%s//:python" % environment,
        }),
        compiler = "@toolchain//:c++" if environment == "peers" else None,  # For PyTorch's adapter.
        package = package,
        env = (_ONE_MACHINE if environment == "mpi" else {}) | env,
        tags = depset(tags + ["python"] + peers).to_list(),
        **kwargs
    )

def keyrail_py_binary(name, main = None, srcs = [], **kwargs):
    """A Python program, which runs in the caller's working directory."""
    main = main or name + ".py"
    _define(_python_binary, name = name, main = main, srcs = depset(srcs + [main]).to_list(), **kwargs)

def keyrail_py_test(name, data = [], tags = [], asan = False, **kwargs):
    """Runs pytest on the files of `srcs` that are named *_test.py or test_*.py.

    With `asan`, it also runs under --config=asan.
    """
    tags = tags + ([] if asan else ["no_sanitizers"])
    _define(_python_test, name = name, data = data + ["//:pyproject.toml"], tags = tags, **kwargs)
