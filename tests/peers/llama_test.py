"""The chat example's network against Transformers, on a small model that it makes and saves."""

import pytest
import torch
from examples.language.llama import Llama
from transformers import LlamaConfig, LlamaForCausalLM

import keyrail as kr


@pytest.mark.parametrize(
    ("bits", "settings"),
    [
        (32, {"tie_word_embeddings": True, "num_key_value_heads": 2}),
        (16, {"head_dim": 24, "rope_theta": 500.0, "rms_norm_eps": 0.01}),
    ],
)
@torch.no_grad()
def test_logits_of_a_prompt_and_of_each_later_token(tmp_path, bits, settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 211}
    config = LlamaConfig(num_hidden_layers=3, num_attention_heads=4, **sizes, **settings)
    model = LlamaForCausalLM(config)
    for parameter in model.parameters():  # Norms start at one, which would hide their misuse.
        parameter += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    tokens = torch.randint(211, (270,))
    expected = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(tokens[None]).logits

    ours = Llama.load(tmp_path, bits, cache_dtype=kr.float32)
    cache = ours.new_cache()
    for end in range(260, 270):
        logits = ours.read(tokens[len(cache.tokens) : end].tolist(), cache)
        torch.testing.assert_close(
            torch.from_dlpack(logits), expected[0, end - 1], rtol=0, atol=1e-4
        )
