"""Rules that lay built files out as Keyrail finds them at run time."""

PythonPackageInfo = provider(
    doc = "A staged `keyrail` package.",
    fields = {"import_root": "The folder that holds it, relative to the runfiles."},
)

def _stage(ctx, layout):
    """Copies each file of `layout` to its path in the target's package."""
    staged = []
    for path, file in layout.items():
        # A copy, not a link, so that code that resolves its own path still finds its neighbours.
        copy = ctx.actions.declare_file(path)
        ctx.actions.run(
            executable = "cp",
            arguments = ["-L", file.path, copy.path],
            inputs = [file],
            outputs = [copy],
            mnemonic = "Stage",
            execution_requirements = {"no-cache": "", "no-sandbox": ""},
            use_default_shell_env = True,
        )
        staged.append(copy)
    return staged

def _plugin_folder_impl(ctx):
    staged = _stage(ctx, {ctx.label.name + "/" + f.basename: f for f in ctx.files.plugins})
    return [DefaultInfo(files = depset(staged), runfiles = ctx.runfiles(staged))]

plugin_folder = rule(
    doc = "A folder with the target's name that holds `plugins`.",
    implementation = _plugin_folder_impl,
    attrs = {"plugins": attr.label_list(allow_files = True)},
)

def _after(file, folders):
    """Returns the part of a file's path that follows the first of `folders` that it holds."""
    for folder in folders:
        _, found, rest = ("/" + file.short_path).partition("/%s/" % folder)
        if found:
            return rest
    fail("%s is not under a folder named %s" % (file.short_path, " or ".join(folders)))

def _write_stubs(ctx, root, staged):
    """Imports the staged package, to declare the functions that it gets from the registry."""
    modules = ["__init__", "_operators", "fft", "linalg", "nn"]
    stubs = [ctx.actions.declare_file("%s/keyrail/%s.pyi" % (root, name)) for name in modules]
    ctx.actions.run(
        executable = ctx.file._python,
        arguments = ["-BPs", ctx.file._stubs.path] + [stub.path for stub in stubs],
        inputs = staged + [ctx.file._stubs],
        outputs = stubs,
        env = {"PYTHONPATH": stubs[0].dirname.removesuffix("/keyrail")},
        mnemonic = "PythonStubs",
        execution_requirements = {"no-sandbox": ""},
    )
    return stubs

def _python_package_impl(ctx):
    layout = {_after(file, ["keyrail"]): file for file in ctx.files.srcs}
    layout[ctx.file.extension.basename] = ctx.file.extension
    layout["lib/" + ctx.file.core.basename] = ctx.file.core
    layout["bin/" + ctx.file.kit.basename] = ctx.file.kit
    layout["lib/" + ctx.file.samples.basename] = ctx.file.samples
    for file in ctx.files.plugins:
        layout["lib/plugins/" + file.basename] = file
    for file in ctx.files.headers:
        layout["include/" + _after(file, ["include", "sdk"])] = file

    root = ctx.label.name + ".site"
    staged = _stage(ctx, {"%s/keyrail/%s" % (root, path): file for path, file in layout.items()})

    # Running needs no stubs, and Python could not import a sanitizer's build to write them.
    files = depset(staged + _write_stubs(ctx, root, staged))
    return [
        DefaultInfo(files = files, runfiles = ctx.runfiles(staged)),
        PythonPackageInfo(import_root = ctx.label.package + "/" + root),
    ]

keyrail_python_package = rule(
    doc = "The `keyrail` package as the wheel installs it, in the folder `NAME.site`.",
    implementation = _python_package_impl,
    attrs = {
        "core": attr.label(default = "//core:libkeyrail.so", allow_single_file = True),
        "extension": attr.label(mandatory = True, allow_single_file = True),
        "headers": attr.label_list(allow_files = True, default = [
            "//core:public_headers",
            "//core/sdk:public_headers",
            "@dlpack//:header_files",
        ]),
        "kit": attr.label(default = "//conformance:keyrail-check", allow_single_file = True),
        "plugins": attr.label_list(default = ["//plugins:builtin"], allow_files = True),
        "samples": attr.label(default = "//conformance/samples", allow_single_file = True),
        "srcs": attr.label_list(allow_files = True, doc = "The files under keyrail/."),
        "_python": attr.label(default = "@toolchain//:python", allow_single_file = True),
        "_stubs": attr.label(default = ":python_stubs.py", allow_single_file = True),
    },
)
