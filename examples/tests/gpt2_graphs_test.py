"""Two symbolic graphs serve a tiny GPT-2 at every length of prompt and every position."""

from functools import partial

import pytest
import tiny_gpt2 as tiny
from gpt2_graphs import generate, saved_and_loaded, trace

import keyrail as kr

TEXT = [(37 * i * i + 11) % tiny.VOCABULARY for i in range(tiny.POSITIONS)]
FORMS = {
    "plain": lambda f: f,
    "functional": kr.functionalize,
    "no views": partial(kr.functionalize, remove="mutations_and_views"),
}


def assert_eagers_tokens(model, graphs, lengths):
    for length in lengths:
        eager = list(model.generate(TEXT[:length], tiny.POSITIONS))
        assert generate(model, *graphs, TEXT[:length], tiny.POSITIONS) == eager, length


@pytest.mark.parametrize("form", FORMS)
def test_every_length_and_position_before_and_after_saving(tmp_path, form):
    model = tiny.model()
    graphs = trace(model, tiny.POSITIONS, FORMS[form])
    assert_eagers_tokens(model, graphs, range(2, tiny.POSITIONS + 1))
    assert_eagers_tokens(model, saved_and_loaded(graphs, tmp_path), range(2, tiny.POSITIONS + 1))


def test_on_mtia_with_no_fallback():
    with kr.no_fallback():
        model = tiny.model("mtia")
        assert_eagers_tokens(model, trace(model, tiny.POSITIONS), [2, 17])


def test_the_cache_can_have_any_length():
    model = tiny.model()
    graph = kr.make_graph(kr.functionalize(model), "symbolic")(
        kr.asarray([1]), model.new_cache(9), 3
    )
    for positions, start in [(3, 2), (30, 11)]:
        ours, eager = model.new_cache(positions), model.new_cache(positions)
        assert (
            graph(kr.asarray([7]), ours, start).tolist()
            == model(kr.asarray([7]), eager, start).tolist()
        )
        assert ours[1][0].tolist() == eager[1][0].tolist()


def test_a_position_past_the_context_is_refused():
    model = tiny.model()
    _, step = trace(model, tiny.POSITIONS)
    with pytest.raises(kr.GuardError, match=f"start is {tiny.POSITIONS}"):
        step(kr.asarray([0]), model.new_cache(tiny.POSITIONS), tiny.POSITIONS)
