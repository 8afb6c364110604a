"""SmolLM2-135M-Instruct, with its real weights, living on mtia. It downloads 270 MB."""

import copy

import pytest
import torch
import transformers

import keyrail as kr

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_it_generates_eagers_tokens_and_moves_little(mtia, cache, is_compiled):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {"max_new_tokens": TOKENS, "do_sample": False, "cache_implementation": cache}
    # On a copy, since a model keeps its static cache, and `to` does not move that.
    expected = copy.deepcopy(model).generate(**prompt, **options)
    assert expected.shape[1] == prompt["input_ids"].shape[1] + TOKENS

    model.to(mtia)
    if is_compiled:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend="keyrail")
    kr.transfer_stats("mtia", reset=True)
    with kr.no_fallback():
        tokens = model.generate(**prompt.to(mtia), **options).cpu()
    moved = sum(kr.transfer_stats("mtia").values()) / TOKENS
    print(f"{moved:.0f} bytes a token: {tokenizer.decode(tokens[0, -TOKENS:])!r}")
    assert tokens.equal(expected)
    assert moved < 4000
