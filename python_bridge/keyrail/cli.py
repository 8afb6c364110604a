"""The `keyrail` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import keyrail as kr
from keyrail import _core
from keyrail._commands import check
from keyrail._commands.new_device import KINDS, write_device
from keyrail._commands.ops import list_operators, print_table
from keyrail._commands.verify import repeat_call


def _plugins(arguments: argparse.Namespace) -> int:
    rows = [(p.name, "loaded" if p.error is None else "refused", p.path) for p in kr.plugins()]
    print_table([("PLUGIN", "STATE", "PATH"), *rows])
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


def _include_dir(arguments: argparse.Namespace) -> int:
    print(Path(__file__).absolute().parent / "include")
    return 0


def _lib_dir(arguments: argparse.Namespace) -> int:
    print(Path(__file__).absolute().parent / "lib")
    return 0


def _new_device(arguments: argparse.Namespace) -> int:
    try:
        print(write_device(arguments.name, arguments.folder, arguments.kind))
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

    ops = commands.add_parser("ops", help="list operators, or explain one")
    ops.add_argument("pattern", nargs="?", default="", help="a name to explain, or part of one")
    ops.add_argument("--all", action="store_true", help="derived forms and services too")
    ops.add_argument("--device", help="show how this device runs each one")
    ops.set_defaults(command=list_operators)

    include_dir = commands.add_parser("include-dir", help="print the folder to pass to -I")
    include_dir.set_defaults(command=_include_dir)

    lib_dir = commands.add_parser("lib-dir", help="print the folder of libkeyrail.so, for -L")
    lib_dir.set_defaults(command=_lib_dir)

    commands.add_parser("check", help="test a device against the CPU")

    verify = commands.add_parser("verify", help="repeat a call that kr.verify has saved")
    verify.add_argument("file", metavar="FILE", type=Path, help="named by the VerificationError")
    verify.add_argument("device", metavar="DEVICE", help="where to run it")
    verify.add_argument("--no-compile", action="store_true", help="use kernels, not the compiler")
    verify.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a plugin to load first"
    )
    verify.set_defaults(command=repeat_call)

    new_device = commands.add_parser("new-device", help="write the source of a working device")
    new_device.add_argument("name", metavar="NAME", help="such as acme")
    new_device.add_argument("folder", metavar="DIR", type=Path, help="where NAME.c goes")
    new_device.add_argument(
        "--kind",
        choices=KINDS,
        default="minimal",
        help="minimal (the default) has one kernel, async has streams and late errors, "
        "and generated gets its kernels from a compiler",
    )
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
