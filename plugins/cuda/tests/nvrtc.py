"""The real NVRTC, on the sources that the stand-in has recorded."""

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    log: str  # It has what ptxas says of registers and local memory.


@functools.cache
def _library() -> ctypes.CDLL:
    ctypes.CDLL(os.environ["REAL_NVRTC_BUILTINS"])
    return ctypes.CDLL(os.environ["REAL_NVRTC"])


@functools.cache
def compile_recording(file: Path, capability: int) -> Compiled:
    """The file's first line is a comment with the plugin's options."""
    nvrtc, source, program = _library(), file.read_bytes(), ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer) == 0
        return buffer.raw

    options = source.partition(b"\n")[0].split()[1:]
    options += [b"--ptxas-options=-v", b"--gpu-architecture=sm_%d" % capability]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None) == 0
    words = (ctypes.c_char_p * len(options))(*options)
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    log = output("ProgramLog").decode()
    assert status == 0, f"{file}: {log}"
    compiled = Compiled(output("PTX").decode(), output("CUBIN"), log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return compiled
