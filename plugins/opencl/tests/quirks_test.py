"""Drivers that differ from PoCL, as quirks.c imitates them."""

import os
import subprocess
from pathlib import Path

import pytest
from python_bridge.tests.support import output_of

ADD = """
    import keyrail as kr
    try:
        two = kr.asarray([1], device="opencl") + 1
        print(two.item(), sum(d.type == "opencl" for d in kr.devices()))
    except kr.DeviceError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quirks")
    real = Path(os.environ["KEYRAIL_OPENCL_LOADER"]).resolve()
    source, loader = Path(__file__).with_name("quirks.c"), folder / "loader.so"
    linking = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", loader, *linking], check=True)
    usual = {"KEYRAIL_OPENCL_LOADER": str(loader), "KEYRAIL_OPENCL_CACHE": str(folder)}
    return lambda program, quirk, **more: output_of(program, QUIRK=quirk, **usual | more)


def test_a_broken_device_does_not_hide_the_others(run):
    assert run(ADD, "broken device") == "2 1"


def test_says_what_a_small_chip_lacks(run):
    assert "has under 16 KiB of local memory" in run(ADD, "small chip")


def test_shows_the_log_whatever_the_status(run):
    # PoCL also counts its errors on stderr.
    quiet = "import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 2)"
    log = run(f"\n    {quiet}{ADD}", "assembler", KEYRAIL_OPENCL_CACHE="").split("Its source")[0]
    assert "CL_INVALID_BINARY" in log and "expected ';'" in log


def test_says_what_to_do_about_groups_that_are_too_large(run):
    message = run(ADD, "small groups", KEYRAIL_OPENCL_THREADS="32")
    assert "groups of 32 threads" in message and "KEYRAIL_OPENCL_THREADS" in message


def test_a_full_device_gives_up_its_cached_blocks_and_still_takes_uploads(run):
    program = """
        import keyrail as kr
        for size in (2 << 20, 8 << 20):
            kr.empty(size, dtype=kr.uint8, device="opencl")
        print(kr.asarray([1, 2], device="opencl").tolist())
    """
    assert run(program, "full") == "[1, 2]"


@pytest.mark.parametrize(("step", "count"), [("x += 1", 4096), ("x[...] = upload", 128)])
def test_the_host_does_not_run_ahead_without_limit(run, step, count):
    program = f"""
        import keyrail as kr
        upload = kr.zeros(1 << 17, dtype=kr.int64)
        x = {"upload" if "upload" in step else "upload[:1]"}.to("opencl")
        print("start", flush=True)
        for _ in range({count}):
            {step}
        print("end", flush=True)
    """
    during = run(program, "tells of waits").split("start")[1].split("end")[0]
    assert 3 <= during.count("wait") <= 5
