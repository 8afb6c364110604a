"""Compares the GPT-2 example with the model and tokenizer of transformers."""

import random

import torch

import keyrail as kr

TEXTS = [
    "Hello, world! It's 2025; they've SAID 'I'LL go'd', haven't they?",
    "  leading, double  and trailing spaces   ",
    "tabs\t\tand\r\nline\n\n\nbreaks \n ",
    "naïve café, Ωμέγα, Привет, 你好世界, こんにちは, 안녕, مرحبا, नमस्ते",
    "🚆🧑\u200d🚀 🇳🇴 e\u0301 ½ ²³ ٣٤ \u2167",
    "\x00\x01\x1c\x1f\x7f\x85\xa0\xad\u2003\u2028\u3000\ufeff x",
    "one<|endoftext|>two <|endoftext|> three<|endoftext|",
    "a" * 300 + "=" * 99 + "1234567890" * 5,
]


def assert_same_tokens(ours, theirs):
    rng = random.Random(0)
    everything = "".join(TEXTS[:-1])
    for text in TEXTS + ["".join(rng.choices(everything, k=40)) for _ in range(500)]:
        tokens = ours.encode(text)
        assert tokens == theirs.encode(text, split_special_tokens=True), repr(text)
        assert "".join(ours.decode(tokens)) == text
        # A cut may fall inside a character.
        some = tokens[rng.randrange(len(tokens)) :][:5]
        assert "".join(ours.decode(some)) == theirs.decode(some, clean_up_tokenization_spaces=False)


def prefill_function(model, mode, length):
    """What gives the logits of `length` tokens. A graph is traced on other tokens than it gets."""

    def prefill(tokens, cache):
        return model.logits(model(tokens, cache))

    if mode == "eager":
        return prefill
    trace = kr.make_graph(kr.functionalize(prefill, remove=mode))
    return trace(kr.asarray([0] * length), model.new_cache(length + 32))


@torch.inference_mode()
def assert_same_model(ours, theirs, prompt, mode):
    """A prefill, then greedy decoding from the cache that it left. Returns the largest error."""
    cache = ours.new_cache(len(prompt) + 32)
    prefill = prefill_function(ours, mode, len(prompt))
    logits = [prefill(kr.asarray(prompt), cache)]
    tokens = list(prompt)
    for _ in range(32):
        tokens.append(int(logits[-1][-1].argmax()))
        logits.append(ours.logits(ours(kr.asarray(tokens[-1:]), cache, len(tokens) - 1)))

    given = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(given), "eos_token_id": None, "pad_token_id": 0}
    expected = theirs.generate(given, max_new_tokens=32, do_sample=False, **options)
    assert tokens == expected[0].tolist()
    assert list(ours.generate(prompt, 32)) == tokens[len(prompt) :]
    error = (torch.from_dlpack(kr.concat(logits)) - theirs(expected).logits[0]).abs().max().item()
    assert error < 1e-3, error
    return error


MODES = ["eager", "mutations", "mutations_and_views"]
