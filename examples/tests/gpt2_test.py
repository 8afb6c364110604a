"""The GPT-2 network, tiny and with random weights."""

import numpy as np
import pytest
import tiny_gpt2 as tiny

import keyrail as kr

WEIGHTS = tiny.random_weights()
PROMPT = [5, 200, 17, 17, 90, 3, 256]


def assert_logits(actual, tokens):
    expected = tiny.reference_logits(WEIGHTS, tokens)[-actual.shape[0] :]
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("chunks", [[7], [1] * 7, [3, 1, 3]])
def test_logits_do_not_depend_on_how_the_tokens_reach_the_cache(chunks):
    model = tiny.model()
    cache, start = model.new_cache(len(PROMPT)), 0
    for count in chunks:
        states = model(kr.asarray(PROMPT[start : start + count]), cache, start)
        start += count
        assert_logits(model.logits(states), PROMPT[:start])


def test_greedy_tokens():
    expected = tiny.reference_generate(WEIGHTS, PROMPT, 32)
    assert len(set(expected)) > 5  # A model that repeated one token would prove little.
    assert list(tiny.model().generate(PROMPT, 32)) == expected


def test_greedy_tokens_on_mtia_with_no_fallback():
    with kr.no_fallback():
        model = tiny.model("mtia:1")
        assert model.token_embedding.device == "mtia:1"
        assert list(model.generate(PROMPT, 32)) == tiny.reference_generate(WEIGHTS, PROMPT, 32)


@pytest.mark.parametrize(("length", "count"), [(tiny.POSITIONS - 2, 3), (tiny.POSITIONS, 1)])
def test_generation_ends_when_the_context_is_full(length, count):
    tokens = list(tiny.model().generate([1] * length, 100))
    assert tokens == tiny.reference_generate(WEIGHTS, [1] * length, count)


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_a_replayed_prefill_gives_the_logits_and_fills_the_cache(remove):
    model = tiny.model()
    prefill = kr.functionalize(lambda *args: model.logits(model(*args)), remove=remove)
    graph = kr.make_graph(prefill)(kr.asarray([0] * 6), model.new_cache(7))
    writes = [node.op for node in graph.nodes if node.op.mutates]
    assert writes == [kr.ops.copy_] * 2 * tiny.LAYERS

    cache = model.new_cache(7)
    assert_logits(graph(kr.asarray(PROMPT[:6]), cache), PROMPT[:6])
    assert_logits(model.logits(model(kr.asarray(PROMPT[6:]), cache, 6)), PROMPT)
