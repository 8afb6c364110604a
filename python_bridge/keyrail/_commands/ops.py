"""`keyrail ops`, which lists operators and explains one."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

import keyrail as kr
from keyrail import _core
from keyrail._runtime.exports import MODULES, PLACES

KINDS = {
    "primitive": "A device needs a kernel, or the call goes through the CPU",
    "decomposed": "A device may have a kernel, and otherwise runs the decomposition",
    "generic": "One kernel, made of copies, serves every device",
    "view": "It needs no kernel, since it computes no elements",
    "composite": "It becomes other operators before any mode or device sees it",
}
# By tag.
_KERNEL_DUTIES = {
    "checks_data": "check the operands' values, even if the result is empty",
    "dynamic_shape": "allocate the results, since data decides their sizes",
}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _implementers(op: kr.Operator) -> str:
    names = {
        target or "every device" if role == "device" else target or role
        for role, target, _ in op.kernels
        if role != "rule"
    }
    return ", ".join(sorted(names)) or ("view" if op.is_view else "derived" if op.mutates else "")


def _route(op: kr.Operator, kind: str) -> str:
    """The first way in which a kind of device can run the operator."""
    kernels = {(role, target) for role, target, _ in op.kernels}
    if ("device", kind) in kernels:
        return "native"
    if op.is_view or ("device", None) in kernels:
        return "needs no kernel"
    if ("decomposition", None) in kernels:
        return "decomposed"
    return "fallback" if op.kernels else "derived"


def _print_coverage(chosen: Sequence[kr.Operator], label: str) -> int:
    kind, loaded = label.partition(":")[0], _core.list_device_types()
    if kind not in loaded:
        problem = f"no loaded plugin provides the device {kind!r} (loaded: {', '.join(loaded)})"
        print(f"keyrail ops: {problem}", file=sys.stderr)
        return 1
    rows = [(_route(op, kind), op.schema) for op in chosen]
    print_table([(f"ON {kind.upper()}", "OPERATOR"), *rows])
    counts = Counter(route for route, _ in rows)
    print(f"\n{', '.join(f'{route}: {count}' for route, count in counts.most_common())}")
    print("A native kernel may still leave some dtypes or layouts to the other ways.")
    return 0


def kind_of(op: kr.Operator) -> str:
    """One of KINDS, or else "service" or "derived form"."""
    own = {role for role, _, plugin in op.kernels if plugin == op.plugin and role != "mode"}
    if "service" in op.tags:
        return "service"
    if not own and op.name.endswith(("_", ".out", ".pure")):
        return "derived form"
    if "decomposition" in own:
        return "decomposed" if "rule" in own else "composite"
    if ("device", None, op.plugin) in op.kernels:
        return "generic"
    return "view" if op.is_view else "primitive"


def facts_of(op: kr.Operator) -> dict[str, str]:
    """What is true of it whatever devices are loaded."""
    forms = [kr.ops[x] for x in (f"{op}_", f"{op}.out", f"{op}.pure") if x in kr.ops]
    prefixes = {place: f"kr.{place}." for place in MODULES.values()} | {"kr": "kr.", "Tensor": "x."}
    names = [
        prefix + name
        for place, prefix in prefixes.items()
        for name, behind in PLACES[place].items()
        if behind == op.name
    ]
    facts = {
        "Kind": kind_of(op),
        "Derived forms": ", ".join(f"`{x}`" for x in forms if kind_of(x) == "derived form"),
        "In Python": ", ".join(f"`{name}`" for name in names),
    }
    return {label: text for label, text in facts.items() if text}


def _explain(op: kr.Operator) -> None:
    facts = facts_of(op)
    if facts["Kind"] in KINDS:
        facts["Kind"] += f". {KINDS[facts['Kind']]}"
        devices = {target or "every device" for role, target, _ in op.kernels if role == "device"}
        facts["Kernels"] = ", ".join(sorted(devices)) or "none"
    print(f"{op.schema}\n")
    if op.doc:
        print(textwrap.fill(op.doc, 80, break_on_hyphens=False), end="\n\n")
    print_table([(f"{label}:", text.replace("`", "")) for label, text in facts.items()])
    for tag, duty in _KERNEL_DUTIES.items():
        if tag in op.tags and op.kernels:
            print(f"\nA kernel must {duty}.")


def list_operators(arguments: argparse.Namespace) -> int:
    chosen = [op for op in kr.ops if arguments.pattern in op.name]
    if not arguments.all:
        chosen = [op for op in chosen if op.kernels and "service" not in op.tags]
    if arguments.pattern in kr.ops and not arguments.all and arguments.device is None:
        _explain(kr.ops[arguments.pattern])
        if not (chosen := [op for op in chosen if op.name != arguments.pattern]):
            return 0
        print(f"\nOther operators with {arguments.pattern!r} in their names:")
    if not chosen:
        print(f"keyrail ops: no operator's name contains {arguments.pattern!r}", file=sys.stderr)
        return 1
    if arguments.device is not None:
        return _print_coverage(chosen, arguments.device)
    rows = [(op.plugin or "", _implementers(op), op.schema) for op in chosen]
    print_table([("PLUGIN", "IMPLEMENTED BY", "OPERATOR"), *rows])
    return 0
