"""The generated kernels through the real NVRTC, and the names that the real libraries export."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from plugins.cuda.tests import families
from plugins.cuda.tests.nvrtc import compile_recording
from python_bridge.tests.support import output_of

import keyrail as kr

PACKS = r"ld\.global(?:\.nc)?\.(?:v2\..64|v4\..32)"
# The kernels behind these read their operands 16 bytes at a time.
PACKED = "add add_halves square sum_rows sum_odd_rows sum_columns argmax variance softmax"
PACKED += " softmax_odd_rows layer_norm fused gather product decoding quantized"

ADD = """
    import keyrail as kr
    try:
        kr.asarray([1.0], device="cuda") + 1
        print(kr.device_stats("cuda")["kernels_compiled"])
    except kr.DeviceError as error:
        print(error)
"""


def record(folder, **environment):
    command = [sys.executable, families.__file__, folder]
    subprocess.run(command, env=os.environ | environment, check=True)
    return folder


@pytest.fixture(scope="module")
def specialized(tmp_path_factory):
    return record(tmp_path_factory.mktemp("specialized"))


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    return record(tmp_path_factory.mktemp("general"), KEYRAIL_KERNEL_SPECIALIZE=str(2**62))


def ptx_of(folder, name):
    [file] = (folder / name).iterdir()
    return compile_recording(file, 90).ptx


@pytest.mark.parametrize("capability", [80, 90])
def test_general_kernels_compile(general, capability):
    files = list(general.glob("*/*.cu"))
    assert len(files) > 10
    assert all(compile_recording(file, capability).cubin.startswith(b"\x7fELF") for file in files)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_specialized_kernels_need_no_local_memory(specialized, name, capability):
    logs = [compile_recording(file, capability).log for file in (specialized / name).iterdir()]
    # CUDA's sine and cosine keep an array there, for very large arguments. Tiled attention copies
    # its results there, once, after its loop over the keys.
    has_array = name in ["complex", "special", "attention", "wide_attention"]
    kind = "spill stores" if has_array else "stack frame"
    assert {size for log in logs for size in re.findall(rf"(\d+) bytes {kind}", log)} == {"0"}


@pytest.mark.parametrize("name", PACKED.split())
def test_large_calls_read_packs(specialized, name):
    files = (specialized / name).iterdir()
    assert any(re.search(PACKS, compile_recording(file, 90).ptx) for file in files)


@pytest.mark.parametrize("name", ["sum_rows", "sum_odd_rows", "sum_columns", "argmax", "fused"])
def test_reductions_shuffle_and_know_their_dtype(specialized, name):
    ptx = ptx_of(specialized, name)
    assert "shfl.sync" in ptx
    assert not re.search(r"ld\.global(\.nc)?\..(8|16)\b", ptx)


@pytest.mark.parametrize(("name", "operands"), [("softmax", 1), ("variance", 1), ("layer_norm", 3)])
def test_a_row_is_read_once(specialized, name, operands):
    ptx = ptx_of(specialized, name)
    # A thread holds four packs of its row.
    assert len(re.findall(r"ld\.global", ptx)) == len(re.findall(PACKS, ptx)) == 4 * operands


def test_a_square_is_a_product(specialized):
    ptx = ptx_of(specialized, "square")
    assert set(re.findall(r"\t(\w+)[.\w]*\.f32\b", ptx)) - {"ld", "st", "mov"} == {"mul"}


def test_products_and_sums_are_fused_only_where_the_source_asks(specialized):
    assert "fma.rn.f32" in ptx_of(specialized, "product")
    assert "fma." not in ptx_of(specialized, "fused")


@pytest.mark.parametrize("capability", ["90", "990"])  # The second gets PTX.
def test_the_plugin_drives_the_real_nvrtc(capability):
    nvrtc = {"KEYRAIL_CUDA_NVRTC": os.environ["REAL_NVRTC"], "KEYRAIL_CUDA_CACHE": ""}
    assert output_of(ADD, STAND_IN_CAPABILITY=capability, **nvrtc) == "1"


def test_an_nvrtc_that_is_loaded_already_gets_its_builtins(monkeypatch):
    monkeypatch.delenv("KEYRAIL_CUDA_NVRTC")
    program = f"""
    import ctypes, os
    ctypes.CDLL(os.path.abspath(os.environ["REAL_NVRTC"]))
    import keyrail as kr
    kr.device_stats("cuda")
    print("libnvrtc-builtins" in open("/proc/self/maps").read()){ADD}"""
    assert output_of(program, KEYRAIL_CUDA_CACHE="").split() == ["True", "1"]


def test_the_real_libraries_export_what_the_plugin_looks_up():
    # The driver's stub refuses to start, which comes after the look-ups.
    assert "cuInit failed" in output_of(ADD, KEYRAIL_CUDA_DRIVER=os.environ["DRIVER_STUB"])
    plugin = Path(kr.__file__).with_name("lib") / "plugins/cuda.so"
    names = set(re.findall(rb"(?<=\0)cublas[A-Z]\w+(?=\0)", plugin.read_bytes()))
    names.remove(b"cublasLt")  # This one is a library.
    assert b"cublasSetWorkspace_v2" in names
    stub = ctypes.CDLL(os.environ["CUBLAS_STUB"])
    assert [name for name in names if not hasattr(stub, name.decode())] == []
