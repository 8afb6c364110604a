"""The GPT-2 example against transformers on the real weights, which it downloads (550 MB).

tools/bazel run //tests/peers:gpt2_real_weights_test -- -s
"""

import pytest
from examples.gpt import GPT2, Tokenizer, download
from gpt2_checks import MODES, assert_same_model, assert_same_tokens
from transformers import GPT2LMHeadModel, GPT2Tokenizer

PROMPTS = {
    "short": "The railway reached the coast in",
    "long": " ".join(f"Train {n} leaves platform {n * n % 11} at {n % 24}:15." for n in range(24)),
}


@pytest.fixture(scope="module")
def folder():
    return download()


@pytest.fixture(scope="module")
def models(folder):
    return GPT2(folder), GPT2LMHeadModel.from_pretrained(folder).eval()


def test_the_tokenizer(folder):
    assert_same_tokens(Tokenizer(folder), GPT2Tokenizer.from_pretrained(folder))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_and_greedy_tokens(folder, models, prompt, mode):
    tokens = Tokenizer(folder).encode(PROMPTS[prompt])
    error = assert_same_model(*models, tokens, mode)
    print(f"{mode}, {len(tokens)} tokens and 32 more: the logits differ by at most {error:.1e}")
