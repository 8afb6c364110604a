"""GPT-2 on other devices against the CPU, with the real weights, which it downloads (550 MB).

tools/bazel run //tests/devices:gpt2_real_weights_test -- -s
"""

import pytest
from examples.language.files import GPT2_NAME, download
from examples.language.gpt2 import GPT2
from examples.language.tokenizer import Tokenizer

import keyrail as kr

PROMPTS = ["The railway reached the coast in", "When surveyors came in 1871 to mark out a line,"]


def continuations(device, count):
    folder = download(GPT2_NAME)
    model, tokenizer = GPT2.load(folder, device), Tokenizer(folder)
    return [list(model.generate(tokenizer.encode(prompt), count)) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expected():
    return continuations("cpu", 32)


def test_mtia_with_no_fallback(expected):
    with kr.no_fallback():
        assert continuations("mtia", 32) == expected
    assert kr.device_stats("mtia")["matrix_operations"] > 0


def test_the_template_device_with_fallback(expected):
    assert continuations("acme", 32) == expected
    print(counts := kr.fallback_counts("acme"))
    assert counts["matmul"] > 0
