"""Starting, contexts, streams, faults and the caches, through the stand-in."""

import ctypes
import os
import shutil
import threading

import numpy as np
import pytest
from plugins.cuda.tests.stand_in import LAUNCH_FAILED, OUT_OF_MEMORY, fail, library
from python_bridge.tests.support import output_of

import keyrail as kr

MANAGED, NAME = 13, b"dltensor"

USE = """
    import keyrail as kr
    try:
        print(sum((kr.asarray([1.0] * 3, device="cuda") + 1).tolist()), end=" ")
        stats = kr.device_stats("cuda")
        print(stats["kernels_compiled"], stats["kernels_read_from_disk"])
    except kr.DeviceError as error:
        print(error)
"""


def ones(*shape, device="cuda"):
    return kr.ones(shape, dtype=kr.float32, device=device)


def backlog(stream):
    return library.stand_in_backlog(ctypes.c_void_p(stream))


def stream_number(device):
    class Library:
        def __dlpack_device__(self):
            return 2, int(device[-1])

        def __dlpack__(self, stream, **keywords):
            raise LookupError(stream)

    with pytest.raises(LookupError) as asked:
        kr.from_dlpack(Library())
    return asked.value.args[0]


def current_context():
    context = ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("KEYRAIL_CUDA_DRIVER", "/absent.so", "cannot open KEYRAIL_CUDA_DRIVER: /absent.so"),
        ("KEYRAIL_CUDA_DRIVER", "libm.so.6", "libm.so.6 has no cuInit"),
        ("KEYRAIL_CUDA_NVRTC", "/absent.so", "cannot open KEYRAIL_CUDA_NVRTC"),
        ("STAND_IN_GPUS", "0", "cuInit failed with CUDA_ERROR_NO_DEVICE"),
        ("STAND_IN_VERSION", "11080", "the driver is for CUDA 11.8"),
    ],
)
def test_says_why_there_is_no_device_and_fake_cuda_works(monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    program = f"""{USE}
    from keyrail import cli
    cli.run(["plugins"])
    with kr.fake_mode():
        print((kr.ones((2, 3), device="cuda") @ kr.ones(3, device="cuda")).device)
    """
    lines = output_of(program).splitlines()
    assert reason in lines[0]
    assert any(reason in line for line in lines[1:])
    assert any(line.split()[:2] == ["cuda", "loaded"] for line in lines)
    assert lines[-1] == "cuda:0"


def test_the_stand_in_is_never_chosen_by_itself(monkeypatch):
    for name in ["DRIVER", "NVRTC", "CUBLAS", "CUDNN"]:
        monkeypatch.delenv(f"KEYRAIL_CUDA_{name}")
    program = f"""{USE}
    print("stand_in.so" in open("/proc/self/maps").read())
    """
    assert output_of(program).endswith("False")


@pytest.mark.parametrize(
    ("driver", "capability", "major"),
    [("12040", "90", "12"), ("13000", "75", "13"), ("13000", "70", "12"), ("14000", "90", "13")],
)
def test_the_nvrtc_that_suits_the_driver_and_the_card_is_found(
    monkeypatch, tmp_path, driver, capability, major
):
    (tmp_path / "lib64").mkdir()
    for version in ["12", "13"]:
        (tmp_path / f"lib64/libnvrtc.so.{version}").symlink_to(os.path.abspath(library._name))
    monkeypatch.delenv("KEYRAIL_CUDA_NVRTC")
    # A file is loaded only once, under its first name, so the driver has to be another file.
    shutil.copy(library._name, tmp_path / "driver.so")
    path = output_of(
        "import keyrail as kr; print(kr.device_stats('cuda')['nvrtc_path'])",
        KEYRAIL_CUDA_DRIVER=str(tmp_path / "driver.so"),
        STAND_IN_VERSION=driver,
        STAND_IN_CAPABILITY=capability,
        CUDA_HOME=str(tmp_path),
    )
    assert path.endswith(f"libnvrtc.so.{major}")


@pytest.mark.parametrize(
    ("capability", "outcome"),
    [("120", "6.0"), ("86", "6.0"), ("70", "cannot compile for"), ("61", "needs 7.0")],
)
def test_gpus_that_nvrtc_does_not_know(monkeypatch, capability, outcome):
    monkeypatch.setenv("STAND_IN_CAPABILITY", capability)
    assert outcome in output_of(USE)


def test_kernels_are_cached_on_disk_and_damage_is_mended(monkeypatch, tmp_path):
    monkeypatch.setenv("KEYRAIL_CUDA_CACHE", str(tmp_path / "cache"))
    assert [output_of(USE), output_of(USE)] == ["6.0 1 0", "6.0 0 1"]
    [file] = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert output_of(USE) == "6.0 1 0"
    assert output_of(USE, STAND_IN_CAPABILITY="80") == "6.0 1 0"


def test_a_kernel_can_be_dropped_while_its_launch_is_queued():
    program = """
        import keyrail as kr
        from plugins.cuda.tests.stand_in import library
        x = kr.asarray([1.0, 2.0], device="cuda")
        for _ in range(2):
            x = kr.asarray(x + 1, copy=True)[::-1].astype(kr.float32).astype(kr.float64)
        print(x.tolist(), library.stand_in_live_modules())
    """
    assert output_of(program, KEYRAIL_KERNEL_COUNT="1") == "[3.0, 4.0] 1"


def test_a_copy_between_gpus_is_direct_and_ordered_on_both_streams():
    x, y = ones(1000), ones(1000, device="cuda:1")
    x += 1
    y += 5  # This has to come before the copy, and it is still queued.
    y[...] = x
    x += 1  # And this after it.
    assert backlog(stream_number("cuda:0")) > 0
    assert (x.tolist(), y.tolist()) == ([3] * 1000, [2] * 1000)
    assert (x + 1).to("cuda:1").tolist() == [4] * 1000


def test_managed_memory_is_imported():
    x, streams = ones(4) * 2, []

    class Library:
        def __dlpack_device__(self):
            return MANAGED, 0

        def __dlpack__(self, stream, **keywords):
            streams.append(stream)
            capsule = x.__dlpack__(stream=stream)
            pointer = ctypes.pythonapi.PyCapsule_GetPointer
            pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
            # A copy of the DLTensor, with no deleter, and so not one of Keyrail's own exports.
            ctypes.memmove(managed, pointer(capsule, b"dltensor"), 48)
            ctypes.c_int32.from_buffer(managed, 8).value = MANAGED
            streams.append(capsule)
            new = ctypes.pythonapi.PyCapsule_New
            new.restype, new.argtypes = ctypes.py_object, [ctypes.c_void_p] * 3
            return new(managed, NAME, None)

    managed = ctypes.create_string_buffer(64)
    y = kr.from_dlpack(Library())
    assert (str(y.device), (y + 1).tolist()) == ("cuda:0", [3] * 4)
    assert streams[0] == stream_number("cuda:0")
    del y
    kr.synchronize("cuda")


def test_another_librarys_current_context_is_left_as_it_was():
    def work():
        assert ones(2, device="cuda:1").to("cuda:1").sum().item() == 2
        seen.append(current_context())
        theirs = ctypes.c_void_p()
        library.cuDevicePrimaryCtxRetain(ctypes.byref(theirs), 1)
        library.cuCtxSetCurrent(theirs)
        assert (ones(2, 2) @ ones(2)).to("cuda:1").tolist() == [2, 2]
        seen.append(current_context() == theirs.value)

    seen = []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [None, True]


def test_uploads_do_not_wait_and_have_read_their_source():
    source = np.ones(1000, np.float32)
    with kr.Stream("cuda") as stream:
        x = kr.asarray(source, device="cuda") + 1
        source[:] = 7
        assert not stream.query()
        assert x.sum().item() == 2000


def test_a_missing_wait_would_show():
    x = kr.zeros(4, device="cuda")
    kr.synchronize("cuda")
    with kr.Stream("cuda") as side:
        x += 1
    assert x.tolist() == [0] * 4
    kr.current_stream("cuda").wait_stream(side)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(("given", "meant"), [(None, 1), (1, 1), (2, 2), (-1, None)])
def test_an_export_makes_the_consumers_stream_wait(given, meant):
    x = ones(4)
    before = [backlog(1), backlog(2)]
    x.__dlpack__(stream=given)
    assert [backlog(1), backlog(2)] == [before[0] + (meant == 1), before[1] + (meant == 2)]
    assert x.__dlpack_device__() == (2, 0)


def test_an_import_passes_the_current_stream():
    with kr.Stream("cuda") as producer:
        x = ones(4) * 3

    class Library:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, **keywords):
            with producer:
                return x.__dlpack__(**keywords)

    assert kr.from_dlpack(Library()).tolist() == [3] * 4


@pytest.mark.parametrize("wait", ["numpy", "synchronize", "another stream"])
def test_a_bad_index_raises_at_the_next_wait_and_poisons_nothing(wait):
    x, indices = ones(4), kr.asarray([1, -5], device="cuda")
    for _ in range(2):
        x[indices] = 0
        with pytest.raises(IndexError, match="index -5 is out of range for axis 0 of size 4"):
            if wait == "another stream":
                other = kr.Stream("cuda")
                other.wait_stream(kr.current_stream("cuda"))
                other.synchronize()
            x.numpy() if wait == "numpy" else kr.synchronize("cuda")
        assert x.tolist() == [1] * 4


def test_a_failed_check_raises_at_the_next_wait():
    x = kr.asarray([0.5, 1.5], kr.float32, device="cuda")
    with kr.no_fallback():
        kr.ops.check_all(x < 2, "{} is too large", x)
        kr.ops.check_all(x < 1, "{} is not a probability", x, error="overflow")
    with pytest.raises(OverflowError, match=r"1\.5 is not a probability"):
        kr.synchronize("cuda")
    assert x.tolist() == [0.5, 1.5]


def test_each_wait_reports_the_faults_before_it():
    x = ones(4)
    x[kr.asarray([7], device="cuda")]
    event = kr.current_stream("cuda").record_event()
    y = x[kr.asarray([9], device="cuda")]
    end = kr.current_stream("cuda").record_event()
    while not end.query():
        pass
    with pytest.raises(IndexError, match="index 7"):
        event.synchronize()
    with pytest.raises(IndexError, match="index 9"):
        y.tolist()


def test_a_stream_does_not_get_faults_from_after_its_wait():
    x, side = ones(4), kr.Stream("cuda")
    kr.current_stream("cuda").wait_stream(side)
    kr.synchronize("cuda")
    with side:
        x[kr.asarray([7], device="cuda")]
    event = side.record_event()
    while not event.query():
        pass
    assert x.tolist() == [1] * 4
    with pytest.raises(IndexError, match="index 7"):
        side.synchronize()


@pytest.mark.parametrize(
    ("function", "status"),
    [("cublasCreate_v2", 3), ("cublasCreate_v2", 1), ("cuModuleLoadData", 2)],
)
def test_the_cache_is_emptied_for_what_the_libraries_allocate(function, status):
    program = f"""
        import ctypes, os, keyrail as kr
        x = kr.asarray([1.0, 2.0], device="cuda")
        kr.empty(1 << 20, device="cuda")
        ctypes.CDLL(os.environ["KEYRAIL_CUDA_DRIVER"]).stand_in_fail(b"{function}", {status})
        print((x @ (x + 1)).item(), kr.memory_stats("cuda")["reserved_bytes"] < 1000)
    """
    assert output_of(program, KEYRAIL_CUDA_CACHE="") == "8.0 True"


def test_out_of_memory_leaves_the_device_usable():
    with pytest.raises(MemoryError, match=f"cannot allocate {2**32} bytes on cuda:0"):
        ones(2**30)
    fail("cuMemAlloc_v2", OUT_OF_MEMORY)  # The retry succeeds.
    assert ones(12_345).sum().item() == 12_345


@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        ("cuLaunchKernel", LAUNCH_FAILED, "cuLaunchKernel failed with error 719"),
        ("cuMemcpyHtoDAsync_v2", LAUNCH_FAILED, "cuMemcpyHtoDAsync failed"),
        ("cuMemcpyDtoHAsync_v2", LAUNCH_FAILED, "cuMemcpyDtoHAsync failed"),
        ("cuModuleLoadData", LAUNCH_FAILED, "cuModuleLoadData failed"),
        ("cuStreamCreate", LAUNCH_FAILED, "cuStreamCreate failed"),
        ("cuDevicePrimaryCtxRetain", LAUNCH_FAILED, "cuDevicePrimaryCtxRetain failed"),
        ("nvrtcCompileProgram", 6, "the stand-in's log"),
        ("cublasCreate_v2", 14, "cuBLAS failed"),
        ("cublasSetWorkspace_v2", 14, "cuBLAS failed"),
        ("cublasGemmStridedBatchedEx_64", 13, "cuBLAS failed"),
    ],
)
def test_a_failure_is_an_error_and_the_next_call_works(function, status, words):
    program = f"""
        import ctypes, os, keyrail as kr
        ctypes.CDLL(os.environ["KEYRAIL_CUDA_DRIVER"]).stand_in_fail(b"{function}", {status})
        for _ in range(2):
            try:
                x = kr.asarray([1.0, 2.0], device="cuda")
                print((x @ (x + 1)).item())
            except kr.DeviceError as error:
                print(error)
    """
    # A kernel on disk needs no compiler, and one that is refused is just compiled again.
    is_cold = function in ["cuModuleLoadData", "nvrtcCompileProgram"]
    output = output_of(program, **({"KEYRAIL_CUDA_CACHE": ""} if is_cold else {}))
    assert words in output
    assert output.endswith("\n8.0")
