"""The `keyrail` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import keyrail as kr
from keyrail import _core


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


def _ops(arguments: argparse.Namespace) -> int:
    chosen = [op for op in kr.ops if arguments.pattern in op.name]
    if not arguments.all:
        chosen = [op for op in chosen if op.kernels and "service" not in op.tags]
    if not chosen:
        print(f"keyrail ops: no operator's name contains {arguments.pattern!r}", file=sys.stderr)
        return 1
    rows = [(op.plugin or "", _implementers(op), op.schema) for op in chosen]
    _print_table([("PLUGIN", "IMPLEMENTED BY", "OPERATOR"), *rows])
    return 0


def _include_dir(arguments: argparse.Namespace) -> int:
    print(Path(__file__).absolute().parent / "include")
    return 0


def run(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="keyrail", description=kr.__doc__)
    parser.add_argument("--version", action="version", version=kr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plugins = commands.add_parser("plugins", help="list plugins and devices, with any refusals")
    plugins.set_defaults(command=_plugins)

    ops = commands.add_parser("ops", help="list operators and who implements them")
    ops.add_argument("pattern", nargs="?", default="", help="only names that contain this")
    ops.add_argument("--all", action="store_true", help="derived forms and services too")
    ops.set_defaults(command=_ops)

    include_dir = commands.add_parser("include-dir", help="print the folder to pass to -I")
    include_dir.set_defaults(command=_include_dir)

    arguments = parser.parse_args(argv)
    status: int = arguments.command(arguments)
    return status


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `keyrail ops | head` ends quietly.
    return run()
