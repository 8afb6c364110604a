"""Rules for C and C++."""

load(":batches.bzl", "in_batches")
load(":staging.bzl", "plugin_folder")

def keyrail_cc_library(name, **kwargs):
    """A static library, with hidden symbols, that can go into a plugin or a program."""
    native.cc_library(linkstatic = True, **in_batches(name, deps_attribute = "implementation_deps", **kwargs))

def _program(rule, name, plugins, data = [], env = {}, **kwargs):
    if plugins:
        folder = name + ".plugins"
        plugin_folder(
            name = folder,
            plugins = plugins,
            tags = ["manual"],
            testonly = kwargs.get("testonly"),
        )
        data = data + [folder]
        env = env | {"KEYRAIL_PLUGIN_PATH": "./%s/%s" % (native.package_name(), folder)}
    rule(data = data, env = env, linkstatic = True, **in_batches(name, **kwargs))

def keyrail_cc_binary(name, plugins = [], **kwargs):
    """A program. Under `bazel run`, KEYRAIL_PLUGIN_PATH leads to `plugins`."""
    _program(native.cc_binary, name, plugins, **kwargs)

def keyrail_cc_test(name, plugins = [], **kwargs):
    """A test, for which KEYRAIL_PLUGIN_PATH leads to `plugins`."""
    _program(native.cc_test, name, plugins, testonly = True, **kwargs)

def _version_script_impl(ctx):
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, "{ global: %s; local: *; };\n" % ctx.attr.export)
    return [DefaultInfo(files = depset([script]))]

_version_script = rule(implementation = _version_script_impl, attrs = {"export": attr.string()})

def _shared_object(file, export, linkopts = [], self_contained = True, **kwargs):
    """Links `file`, which exports the one symbol `export`."""
    script = file + ".lds"
    _version_script(name = script, export = export)
    native.cc_binary(
        linkshared = True,
        additional_linker_inputs = [script],
        linkopts = linkopts + [
            "-Wl,--version-script=$(location %s)" % script,
            "-Wl,--undefined=" + export,
        ] + (["-Wl,-z,defs"] if self_contained else []),
        **in_batches(file, **kwargs)
    )

def _common(kwargs):
    return {key: kwargs[key] for key in ["tags", "testonly", "visibility"] if key in kwargs}

def _conformance_test(plugin, tags, deps):
    """Loads the plugin, and checks each device that it defines and that can run here."""
    others = ["//plugins/ops", "//plugins/cpu", "//plugins/proxy", "//conformance/samples"]
    if "//core:codegen" in deps and plugin != "codegen":
        others.append("//plugins/codegen")
    name = plugin + "_conformance_test"
    native.sh_test(
        name = name,
        srcs = ["//conformance:keyrail-check"],
        args = ["--devices-of=$(rootpath %s.so)" % plugin] +
               ["--plugin=$(rootpath %s)" % other for other in others] +
               ["'--launcher=tools/bazel run //%s:%s --'" % (native.package_name(), name)] +
               select({
                   "//tools/build:asan": ["--quick"],
                   "//tools/build:tsan": ["--quick"],
                   "//conditions:default": [],
               }),
        data = [plugin + ".so"] + others,
        tags = tags,
    )

def keyrail_plugin(name, **kwargs):
    """A plugin, `name.so`, that exports only `keyrail_plugin_init` and does not link the core.

    In a folder plugins/X, unless it is `testonly`, it also gets the test `name_conformance_test`.
    """
    kwargs.setdefault("visibility", ["//visibility:public"])
    _shared_object(name + ".so", "keyrail_plugin_init", **kwargs)
    native.alias(name = name, actual = name + ".so", **_common(kwargs))
    if native.package_name().rpartition("/")[0] == "plugins" and not kwargs.get("testonly"):
        _conformance_test(name, kwargs.get("tags", []), kwargs.get("deps", []))

def keyrail_shared_library(name, interface = ["//core:abi"], linkopts = [], **kwargs):
    """The core, `libname.so`, which exports only `keyrail_get_api`.

    Args:
      name: A target that lists this in `deps` links the library dynamically.
      interface: The libraries whose headers such a target sees.
      linkopts: As for cc_binary.
      **kwargs: As for cc_binary.
    """
    file = "lib%s.so" % name
    _shared_object(file, "keyrail_get_api", linkopts + ["-Wl,-soname," + file], **kwargs)
    native.cc_library(name = name, srcs = [file], deps = interface, **_common(kwargs))

def keyrail_python_extension(name, deps = [], linkopts = [], **kwargs):
    """The module `name.abi3.so`, for Python 3.11 and later, which finds the core in lib/."""
    _shared_object(
        name + ".abi3.so",
        "PyInit_" + name,
        linkopts = linkopts + ["-Wl,-rpath,$$ORIGIN/lib"],
        self_contained = False,  # The interpreter supplies its own symbols.
        deps = deps + ([] if "@python//:headers" in deps else ["@python//:headers"]),
        **kwargs
    )
    native.alias(name = name, actual = name + ".abi3.so", **_common(kwargs))
