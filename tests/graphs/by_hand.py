"""Writes graph files from the words of docs/reference/graph-files.md, with no help from Keyrail."""

import struct

NONE, FALSE, TRUE = b"\0", b"\1", b"\2"
NO, YES = b"\0", b"\1"
FLOAT32, FLOAT64 = 12, 13


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def number(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + number(n >> 7)


def string(text):
    return number(len(text.encode())) + text.encode()


def sequence(*items):
    return number(len(items)) + b"".join(items)


def integer(n):
    return b"\3" + number(2 * n if n >= 0 else -2 * n - 1)


def items(*terms):
    return b"\14" + sequence(*terms)


def value(index):
    return b"\16" + number(index)


def layout(shape, strides, dtype=FLOAT64, offset=0):
    return number(dtype) + number(len(shape)) + b"".join(map(integer, [*shape, *strides, offset]))


def new_value(*fields, **named):
    return b"\20" + number(0) + layout(*fields, **named)


def operator(name, *args, plugin="ops", aliases=(0,)):
    """An argument is a name, which ends in "!" if it is written, or a name and its default."""
    encoded = [
        string(arg.rstrip("!")) + (YES if arg.endswith("!") else NO) + NO
        if isinstance(arg, str)
        else string(arg[0]) + NO + YES + arg[1]
        for arg in args
    ]
    head = string(name) + string(plugin) + string(f"{name}(as it was)")
    return head + sequence(*encoded) + sequence(*map(number, aliases))


def source(name, described, kind=0, tensor=0):
    return (
        number(kind)
        + string(name) * 2
        + NO
        + described
        + number(tensor)
        + NO * 2
        + integer(0)
        + NO * 2
    )


def premises(strides=(), read_only=(), sharings=(), autocast=NONE, autocast_matters=NO):
    """What follows a program in version 2."""
    rows = ([b"".join(map(number, row)) for row in table] for table in (read_only, sharings))
    tables = [map(number, strides), *rows]
    return b"".join(sequence(*table) for table in tables) + autocast + autocast_matters


def program(
    operators, nodes, *, x=None, outputs=None, device="cpu", interface="", blocks=(), tensors=()
):
    """One input, x, which is float64[2, 3] by default, and one output, the first result."""
    x = source("x", layout((2, 3), (3, 1))) if x is None else x
    return b"".join(
        [
            string(interface) + sequence(string(device)) + sequence(*operators),
            sequence(*blocks) + sequence(*tensors) + sequence() * 3,
            sequence(x) + sequence(*nodes),
            sequence(value(0)) + sequence(*outputs or [value(1)]) + NONE,
        ]
    )


def file(program, data=b"", version=1):
    size = 36 + len(program) + len(data) + 4
    header = b"\x89KRG\r\n\x1a\n" + struct.pack(
        "<IIQQ", version, crc32c(program), len(program), size
    )
    return (
        header
        + struct.pack("<I", crc32c(header))
        + program
        + data
        + struct.pack("<I", crc32c(data))
    )
