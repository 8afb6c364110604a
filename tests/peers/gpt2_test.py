"""The GPT-2 example against transformers, on a small model that transformers makes and saves."""

import pytest
import torch
from examples.language.gpt2 import GPT2
from examples.language.tokenizer import Tokenizer
from gpt2_checks import MODES, TEXTS, assert_same_model, assert_same_tokens
from tests.benchmarks.torch_gpt2 import GPT2 as TorchGPT2
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

PROMPT = [3, 141, 59, 26, 53, 58, 97, 93, 23]


def save_random_model(folder, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 64, "n_positions": 48, "vocab_size": 211}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **settings, bos_token_id=0, eos_token_id=0))
    for parameter in model.parameters():  # Biases start at zero, which would hide their misuse.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return model.float().eval()


@pytest.mark.parametrize("mode", MODES)
def test_logits_and_greedy_tokens(tmp_path, mode):
    theirs = save_random_model(tmp_path)
    assert_same_model(GPT2.load(tmp_path), theirs, PROMPT, mode)


def test_bfloat16_weights_and_other_settings(tmp_path):
    theirs = save_random_model(tmp_path, torch.bfloat16, n_inner=100, layer_norm_epsilon=0.01)
    assert_same_model(GPT2.load(tmp_path), theirs, PROMPT, "eager")


@pytest.mark.parametrize("repack", [False, True])
def test_the_benchmark_runs_the_same_program_in_pytorch(tmp_path, repack):
    save_random_model(tmp_path)
    expected = list(GPT2.load(tmp_path).generate(PROMPT, 32))
    assert TorchGPT2(tmp_path, repack).generate(PROMPT, 32) == expected


def test_the_tokenizer(tmp_path):
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(TEXTS, 600, min_frequency=1, special_tokens=["<|endoftext|>"])
    trainer.save_model(str(tmp_path))
    theirs = GPT2Tokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "saved")
    assert_same_tokens(Tokenizer(tmp_path / "saved"), theirs)
