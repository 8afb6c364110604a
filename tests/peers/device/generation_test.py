"""Transformers' `generate`, unmodified, on a small Llama with random weights."""

import copy

import pytest
import torch
import transformers

import keyrail as kr


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_only_tokens_cross(mtia, cache):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 5))
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache}
    expected = copy.deepcopy(model).generate(prompt, **options)  # It keeps its static cache.

    model.to(mtia)
    kr.transfer_stats("mtia", reset=True)
    with kr.no_fallback():
        assert model.generate(prompt.to(mtia), **options).tolist() == expected.tolist()
        assert sum(kr.transfer_stats("mtia").values()) < 12 * 100
        assert model.generate(prompt.to(mtia), do_sample=True, top_p=0.9, **options).shape == (
            2,
            17,
        )
