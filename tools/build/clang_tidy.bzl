"""Runs clang-tidy on each source file or batch as a Bazel action, so that its results are cached."""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load(":batches.bzl", "BatchInfo")

_ACTIONS = {"c": ACTION_NAMES.c_compile, "cc": ACTION_NAMES.cpp_compile}

# Clang reads the same C and C++ libraries' headers as GCC, whose warnings are the ones that count.
# The checks for unused `using` see only the main file, so a batch's members that have one get a run.
_COMMAND = """
gcc=$1 clang_tidy=$2 config=$3 report=$4 source=$5 members=$6
shift 6
flags=("$@" -w --target="$("$gcc" -dumpmachine)" --sysroot="$("$gcc" -print-sysroot)"
    --gcc-install-dir="$(dirname "$("$gcc" -print-libgcc-file-name)")")
check() {
  "$clang_tidy" --quiet --config-file="$config" "$@" -- "${flags[@]}" >"$report" 2>&1 ||
    { sed "s,$PWD/,," "$report"; exit 1; }
}
check "$source"
for member in $(grep -lE '^ *(using \\w*::|namespace \\w+ =)' $members </dev/null); do
  check --checks='-*,misc-unused-alias-decls,misc-unused-using-decls' "$member"
done
"""

def _compile_flags(ctx, toolchain, features, context, action):
    attr = ctx.rule.attr
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        user_compile_flags = [flag for option in attr.copts for flag in ctx.tokenize(option)],
        quote_include_directories = context.quote_includes,
        include_directories = depset(transitive = [context.includes, context.system_includes]),
        preprocessor_defines = depset(attr.local_defines, transitive = [context.defines]),
    )
    flags = cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = action,
        variables = variables,
    )

    # Clang rejects GCC's own -f options, and none of them changes what the source means.
    flags = [flag for flag in flags if not flag.startswith("-f")]

    # One of Highway's targets shows what all of them would.
    flags += ["-march=native", "-DHWY_COMPILE_ONLY_STATIC"]
    return flags + ["-isystem" + folder for folder in context.external_includes.to_list()]

def _clang_tidy_impl(target, ctx):
    if ctx.rule.kind not in ["cc_binary", "cc_library", "cc_test"]:
        return []
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    private_deps = getattr(ctx.rule.attr, "implementation_deps", [])
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [t[CcInfo].compilation_context for t in [target] + private_deps],
    )

    sources = {file: [] for file in ctx.rule.files.srcs if file.is_source and file.extension in _ACTIONS}
    for batch in ctx.rule.attr.srcs:
        if BatchInfo in batch:
            sources[batch.files.to_list()[0]] = [file.path for file in batch[BatchInfo].members]

    reports = []
    for source, members in sources.items():
        report = ctx.actions.declare_file("%s.tidy/%s.txt" % (ctx.label.name, source.short_path))
        paths = [file.path for file in [ctx.file._clang_tidy, ctx.file._config, report, source]]
        flags = _compile_flags(ctx, toolchain, features, context, _ACTIONS[source.extension])
        ctx.actions.run_shell(
            command = _COMMAND,
            arguments = [toolchain.compiler_executable] + paths + [" ".join(members)] + flags,
            inputs = depset([source, ctx.file._config, ctx.file._clang_tidy], transitive = [context.headers]),
            outputs = [report],
            mnemonic = "ClangTidy",
            progress_message = "Checking %s with clang-tidy" % source.short_path,
            use_default_shell_env = True,
        )
        reports.append(report)
    return [OutputGroupInfo(clang_tidy = depset(reports))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_clang_tidy": attr.label(default = "@lint//:clang-tidy", allow_single_file = True),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
