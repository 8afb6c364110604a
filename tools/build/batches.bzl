"""Compiles the C++ files of one folder together, as one file that includes them all.

Most of a small file's time goes to headers and to the templates that it takes from them. A batch
pays for those once. In return, the names in its files' anonymous namespaces must differ.
"""

BatchInfo = provider(doc = "A batch.", fields = {"members": "The files that it includes."})

def _batch_impl(ctx):
    batch = ctx.actions.declare_file(ctx.label.name + ".cc")
    ctx.actions.write(batch, "".join(['#include "%s"\n' % file.path for file in ctx.files.members]))
    return [DefaultInfo(files = depset([batch])), BatchInfo(members = ctx.files.members)]

_batch = rule(implementation = _batch_impl, attrs = {"members": attr.label_list(allow_files = True)})

def in_batches(name, srcs = [], batch = True, deps_attribute = "deps", **kwargs):
    """Returns the arguments of a C++ rule, with each folder's `.cc` files replaced by one batch.

    Args:
      name: The rule's name.
      srcs: Its sources.
      batch: False leaves them as they are.
      deps_attribute: The attribute through which the batches get at their members.
      **kwargs: Its other arguments.
    """
    folders = {}
    for source in srcs:
        if batch and source.endswith(".cc") and ":" not in source:
            folders.setdefault(source.rpartition("/")[0], []).append(source)

    private = {"tags": ["manual"], "testonly": kwargs.get("testonly")}
    batches, batched = [], []
    for folder, members in folders.items():
        if len(members) > 1:
            batches.append("%s.%s" % (name, folder.replace("/", ".") or "batch"))
            _batch(name = batches[-1], members = sorted(members), **private)
            batched += members
    if batched:
        native.cc_library(name = name + ".members", textual_hdrs = batched, **private)
        kwargs[deps_attribute] = kwargs.get(deps_attribute, []) + [name + ".members"]
    return kwargs | {"name": name, "srcs": batches + [s for s in srcs if s not in batched]}
