"""The `keyrail` command."""

import argparse
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import keyrail as kr
from keyrail import _core
from keyrail._commands import check
from keyrail._commands.new_device import write_device


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _plugins(arguments: argparse.Namespace) -> int:
    rows = [(p.name, "loaded" if p.error is None else "refused", p.path) for p in kr.plugins()]
    _print_table([("PLUGIN", "STATE", "PATH"), *rows])
    for plugin in kr.plugins():
        if plugin.error is not None:
            print(f"\n{plugin.path} was refused: {plugin.error}")
    devices = kr.devices()
    print(f"\nDevices: {', '.join(map(str, devices))}")
    for kind in sorted(set(_core.list_device_types()) - {device.type for device in devices}):
        try:
            kr.synchronize(kind)
        except kr.DeviceError as error:
            print(f"{kind} cannot run here: {str(error).removeprefix('synchronize: ')}")
    print(f"Keys, outermost first: {', '.join(_core.list_keys()) or 'none'}")
    return 0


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
    _print_table([(f"ON {kind.upper()}", "OPERATOR"), *rows])
    counts = Counter(route for route, _ in rows)
    print(f"\n{', '.join(f'{route}: {count}' for route, count in counts.most_common())}")
    print("A native kernel may still leave some dtypes or layouts to the other ways.")
    return 0


def _ops(arguments: argparse.Namespace) -> int:
    chosen = [op for op in kr.ops if arguments.pattern in op.name]
    if not arguments.all:
        chosen = [op for op in chosen if op.kernels and "service" not in op.tags]
    if not chosen:
        print(f"keyrail ops: no operator's name contains {arguments.pattern!r}", file=sys.stderr)
        return 1
    if arguments.device is not None:
        return _print_coverage(chosen, arguments.device)
    rows = [(op.plugin or "", _implementers(op), op.schema) for op in chosen]
    _print_table([("PLUGIN", "IMPLEMENTED BY", "OPERATOR"), *rows])
    return 0


def _include_dir(arguments: argparse.Namespace) -> int:
    print(Path(__file__).absolute().parent / "include")
    return 0


def _lib_dir(arguments: argparse.Namespace) -> int:
    print(Path(__file__).absolute().parent / "lib")
    return 0


def _new_device(arguments: argparse.Namespace) -> int:
    try:
        print(write_device(arguments.name, arguments.folder))
    except (OSError, ValueError) as error:
        print(f"keyrail new-device: {error}", file=sys.stderr)
        return 1
    return 0


def _show(arguments: argparse.Namespace) -> int:
    from keyrail._graphs import graph_file, picture

    try:
        # With no data for its captured tensors, it needs no device and little memory.
        graph = kr.Graph(*graph_file.load(arguments.file, None, captured=False))
        if arguments.dot or arguments.svg:
            print(graph.to_dot() if arguments.dot else graph.to_svg())
            return 0
    except (OSError, ValueError, kr.PluginError) as error:
        message = str(error).removeprefix("load_graph: ")
        print(f"keyrail show: {picture.printable(message)}", file=sys.stderr)
        return 1
    lines = [*str(graph).split("\n"), "", "Guards:", *(f"    {line}" for line in graph.guards)]
    print("\n".join(map(picture.printable, lines)))
    return 0


def run(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["check"]:
        return check.check(words[1:])  # The kit has its own options and help.
    parser = argparse.ArgumentParser(prog="keyrail", description=kr.__doc__)
    parser.add_argument("--version", action="version", version=kr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plugins = commands.add_parser("plugins", help="list plugins and devices, with any refusals")
    plugins.set_defaults(command=_plugins)

    ops = commands.add_parser("ops", help="list operators and who implements them")
    ops.add_argument("pattern", nargs="?", default="", help="only names that contain this")
    ops.add_argument("--all", action="store_true", help="derived forms and services too")
    ops.add_argument("--device", help="show how this device runs each one")
    ops.set_defaults(command=_ops)

    include_dir = commands.add_parser("include-dir", help="print the folder to pass to -I")
    include_dir.set_defaults(command=_include_dir)

    lib_dir = commands.add_parser("lib-dir", help="print the folder of libkeyrail.so, for -L")
    lib_dir.set_defaults(command=_lib_dir)

    commands.add_parser("check", help="test a device against the CPU")

    new_device = commands.add_parser("new-device", help="write the source of a working device")
    new_device.add_argument("name", metavar="NAME", help="such as acme")
    new_device.add_argument("folder", metavar="DIR", type=Path, help="where NAME.c goes")
    new_device.set_defaults(command=_new_device)

    show = commands.add_parser("show", help="print or draw a saved graph")
    show.add_argument("file", metavar="FILE", type=Path, help="written by Graph.save")
    pictures = show.add_mutually_exclusive_group()
    pictures.add_argument("--svg", action="store_true", help="print a picture, as SVG")
    pictures.add_argument("--dot", action="store_true", help="print it in Graphviz's language")
    show.set_defaults(command=_show)

    arguments = parser.parse_args(words)
    status: int = arguments.command(arguments)
    return status


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `keyrail ops | head` ends quietly.
    return run()
