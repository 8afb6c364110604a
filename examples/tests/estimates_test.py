import subprocess
import sys

import pytest
import size_llama
import tiny_gpt2

import keyrail as kr

PEAK_MEMORY = """
import pathlib, size_llama
print(size_llama.size(4096))
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def test_llama_has_its_parameters_and_two_flops_for_each():
    report = size_llama.size(1000)
    parameters = 70_553_706_496
    assert report.captured_bytes == 2 * parameters
    embedding, norms = 128256 * 8192, 161 * 8192
    in_layers = parameters - 2 * embedding - norms
    assert report.by_operator["linear"].flops == 2 * (1000 * in_layers + embedding)
    assert not report.guessed


def test_llama_is_sized_in_little_memory():
    path = f"import sys; sys.path[:] = {sys.path!r}"
    *table, kilobytes = subprocess.check_output([sys.executable, "-c", path + PEAK_MEMORY]).split()
    assert b"cuda:0" in table
    assert int(kilobytes) < 200_000


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize(("start", "count"), [(0, 40), (8, 16), (20, 1)])
def test_the_peak_of_gpt2_is_the_allocators(device, start, count):
    before = kr.memory_stats(device)["allocated_bytes"]
    model = tiny_gpt2.model(device)
    arguments = kr.arange(count, device=device), model.new_cache(40)

    def forward(tokens, cache):
        return model.logits(model(tokens, cache, start))

    kr.reset_peak_memory(device)
    held = kr.memory_stats(device)["allocated_bytes"]
    forward(*arguments)
    peak = kr.memory_stats(device)["peak_bytes"]
    report = kr.estimate(forward, device)(*arguments)
    assert report.peak_bytes == pytest.approx(peak - before, rel=0.02)
    if device == "cpu":  # mtia also gets a row-major copy of its part of the cache.
        assert report.working_bytes == pytest.approx(peak - held, rel=0.02)
