"""The GPT-2 example against transformers on the real weights, which it downloads (550 MB).

tools/bazel run //tests/peers:gpt2_real_weights_test -- -s
"""

import pytest
import torch
from examples.language.files import GPT2_NAME, download
from examples.language.gpt2 import GPT2
from examples.language.tokenizer import Tokenizer
from examples.tests.gpt2_graphs import generate, saved_and_loaded, trace
from gpt2_checks import MODES, assert_same_model, assert_same_tokens
from transformers import GPT2LMHeadModel, GPT2Tokenizer

import keyrail as kr

PROMPTS = {
    "short": "The railway reached the coast in",
    "paragraph": (
        "For most of the century the valley had one road, and in winter it had none. The farmers "
        "took their wool down to the harbour by mule, sold it for whatever the merchants offered, "
        "and carried salt and iron back. When surveyors came in 1871 to mark out a railway, few "
        "people believed that it would be built, and fewer still that it would pay. It took nine "
        "years, four tunnels and a viaduct of eleven arches. On the morning that the line opened,"
    ),
}
TIMETABLE = " ".join(f"Train {n} leaves platform {n * n % 11} at {n % 24}:15." for n in range(24))


@pytest.fixture(scope="module")
def folder():
    return download(GPT2_NAME)


@pytest.fixture(scope="module")
def models(folder):
    return GPT2.load(folder), GPT2LMHeadModel.from_pretrained(folder).eval()


def test_the_tokenizer(folder):
    assert_same_tokens(Tokenizer(folder), GPT2Tokenizer.from_pretrained(folder))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_and_greedy_tokens(folder, models, prompt, mode):
    tokens = Tokenizer(folder).encode(PROMPTS[prompt])
    error = assert_same_model(*models, tokens, mode)
    print(f"{mode}, {len(tokens)} tokens and 32 more: the logits differ by at most {error:.1e}")


def test_two_saved_symbolic_graphs_give_eagers_tokens(folder, tmp_path):
    model, positions = GPT2.load(folder), 110
    graphs = saved_and_loaded(trace(model, positions), tmp_path)
    text = Tokenizer(folder).encode(PROMPTS["paragraph"])
    for length in 2, 64, 101:
        eager = list(model.generate(text[:length], positions - length + 1))
        assert generate(model, *graphs, text[:length], positions) == eager


def root_mean_square(errors):
    return torch.cat(errors).square().mean().sqrt()


@torch.inference_mode()
def test_a_text_that_magnifies_rounding(folder, models):
    """On this one PyTorch's own float32 is over 1e-3 from its float64, so that is the measure.

    Either's error moves by a factor of two with the first token, so six starts are pooled.
    """
    ours, theirs = models
    precise = GPT2LMHeadModel.from_pretrained(folder).double()
    our_errors, their_errors = [], []
    for start in range(6):
        tokens = Tokenizer(folder).encode(TIMETABLE)[start:]
        exact = precise(torch.tensor([tokens])).logits[0]
        logits = ours.logits(ours(kr.asarray(tokens), ours.new_cache(len(tokens))))
        our_errors.append(torch.from_dlpack(logits) - exact)
        their_errors.append(theirs(torch.tensor([tokens])).logits[0] - exact)
    our_error, their_error = root_mean_square(our_errors), root_mean_square(their_errors)
    print(f"root mean square: {our_error:.1e} from float64, and PyTorch {their_error:.1e}")
    assert our_error < 1.25 * their_error
