"""The Llama network, tiny and with random weights, and the choice of a token."""

import math
from collections import Counter

import numpy as np
import pytest
import tiny_llama as tiny
from examples.language import weights as weights_module
from examples.language.cache import ContextFullError
from examples.language.sampling import Sampler

import keyrail as kr

WEIGHTS = tiny.random_weights()
TEXT = np.random.default_rng(1).integers(0, 258, 600).tolist()


def assert_logits(model, chunks, weights=WEIGHTS, tolerance=2e-3):
    expected = tiny.reference_logits(weights, TEXT[: sum(chunks)])
    cache, done = model.new_cache(), 0
    for count in chunks:
        logits = model.read(TEXT[done : done + count], cache)
        done += count
        np.testing.assert_allclose(logits.tolist(), expected[done - 1], rtol=0, atol=tolerance)


@pytest.mark.parametrize("chunks", [[1] * 4, [3, 1, 3], [255, 1, 1, 2], [257, 343]])
def test_one_graph_serves_every_length_while_the_cache_grows(chunks):
    assert_logits(tiny.model(), chunks)


def test_a_float16_cache():
    assert_logits(tiny.model(cache_dtype=kr.float16), [30, 1, 1], tolerance=0.05)


def rounded(name, array, bits):
    if array.ndim == 1 or bits == 32:
        return array
    if bits == 16:
        return kr.asarray(array).to(kr.bfloat16).to(kr.float32).numpy()
    return kr.dequantize(kr.quantize(array, 8 if "embed" in name else bits)).numpy()


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_each_type_gives_the_logits_of_its_rounded_weights(bits, device, monkeypatch):
    monkeypatch.setattr(weights_module, "BLOCK", 7 * 32)  # Blocks that do not divide a matrix.
    expected = {name: rounded(name, array, bits) for name, array in WEIGHTS.items()}
    with kr.no_fallback():
        model = tiny.model(bits, device)
        assert_logits(model, [9, 1, 1], expected, tolerance=2e-3 if bits > 8 else 0.2)
        assert 0 <= Sampler()(model.read([1], model.new_cache())) < 258


def test_a_rewound_cache_forgets():
    model = tiny.model()
    cache = model.new_cache()
    expected = model.read(TEXT[:5], cache)
    model.read(TEXT[100:120], cache)
    del cache.tokens[4:]
    assert kr.allclose(model.read(TEXT[4:5], cache), expected, atol=1e-4)


def test_a_cache_that_was_interrupted_as_it_grew(monkeypatch):
    def interrupt(device):
        raise KeyboardInterrupt

    model = tiny.model()
    cache = model.new_cache()
    model.read(TEXT[:4], cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kr, "empty_cache", interrupt)
        model.read(TEXT[4:300], cache)
    expected = model.read(TEXT[:5], model.new_cache())
    assert kr.allclose(model.read(TEXT[4:5], cache), expected, atol=1e-4)


def test_a_full_context_is_refused_and_keeps_its_tokens():
    model = tiny.model()
    cache = model.new_cache()
    model.read(TEXT[:5], cache)
    with pytest.raises(ContextFullError, match="has 605 tokens, and the model reads at most 600"):
        model.read(TEXT, cache)
    assert cache.tokens == TEXT[:5]


@pytest.mark.parametrize(
    ("value", "bits"),
    [(math.nan, 32), (math.inf, 16), (math.nan, 8), (-math.inf, 4), (3.4e38, 16), (1e30, 4)],
)
def test_a_weight_that_its_type_cannot_hold_is_named(value, bits):
    weights, name = tiny.random_weights(), "model.layers.1.self_attn.v_proj.weight"
    weights[name][3, 5] = value
    with pytest.raises(ValueError, match=name):
        tiny.model(bits, weights=weights)


def test_tokens_are_drawn_in_proportion_among_the_likeliest():
    logits = kr.log(kr.asarray([0.05, 0.6, 0.15, 0.2]))
    sample = Sampler(temperature=0.5, top=2, seed=0)
    counts = Counter(sample(logits) for _ in range(2000))
    assert counts.keys() == {1, 3}
    assert counts[1] / 2000 == pytest.approx(0.36 / 0.4, abs=0.03)
    assert Sampler(temperature=0)(logits) == 1


def test_a_score_that_is_not_a_number_is_an_error():
    with pytest.raises(ValueError, match="overflowed"):
        Sampler()(kr.asarray([1.0, math.nan, 2.0]))
