"""On the CPU, views of the weights last from call to call, and do not keep a model alive."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comparing import assert_same, compiled
from torch import nn
from weights_test import CHANGES, WIDTH

import keyrail as kr


class Watching(kr.DispatchMode):
    """Notes what `look` gives for the weight of each linear layer."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def dispatch(self, op, args, kwargs):
        if op == kr.ops.linear:
            self.seen.append(self.look(args[1]))
        return NotImplemented


def settle(fast, x, calls=20):
    for _ in range(calls):
        fast(x)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_a_weight_is_not_imported_at_each_call(monkeypatch):
    fast, x, imports = compiled(nn.Linear(2, 2)), torch.ones(1, 2), []
    settle(fast, x)
    real = kr.from_dlpack
    monkeypatch.setattr(kr, "from_dlpack", lambda *a, **k: imports.append(a) or real(*a, **k))
    settle(fast, x)
    assert len(imports) == 20  # Those of x.


def test_every_change_is_noticed_while_views_are_kept():
    model, x = nn.Linear(WIDTH, WIDTH), torch.randn(1, WIDTH)
    fast = compiled(model)
    more = {
        "negated": lambda model: setattr(model.weight, "data", model.weight.data._neg_view()),
        "assigned": lambda model: model.load_state_dict(
            nn.Linear(WIDTH, WIDTH).state_dict(), assign=True
        ),
        "set": lambda model: model.weight.set_(torch.randn(WIDTH, WIDTH)),
        "moved": lambda model: model.share_memory(),
    }
    for name, change in (CHANGES | more).items():
        settle(fast, x, 70)
        change(model)
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4, msg=name)


def test_the_model_is_freed_and_may_stay_copy_on_write():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    fast, twin = compiled(model), model.weight._lazy_clone()
    settle(fast, x)
    if hasattr(torch.Tensor, "const_data_ptr"):
        assert torch._C._is_cow_tensor(model.weight) and torch._C._is_cow_tensor(twin)
    storage = weakref.ref(model.bias.untyped_storage())
    model.double()
    assert storage() is None


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:]])
def test_a_view_that_a_mode_has_kept_outlives_the_model(keep):
    model, x = nn.Linear(WIDTH, WIDTH), torch.ones(1, WIDTH)
    fast = compiled(model)
    settle(fast, x)
    with Watching(keep) as mode:
        fast(x)
    storage, expected = weakref.ref(model.weight.untyped_storage()), keep(model.weight).tolist()
    model.double()
    assert storage() is not None and mode.seen[0].tolist() == expected
    mode.seen.clear()
    settle(compiled(torch.neg), x, 1)  # Keyrail hands imported memory back at its next call.
    gc.collect()
    assert storage() is None


def test_threads_and_models_that_share_one_graph():
    models, x = [nn.Linear(WIDTH, WIDTH) for _ in range(3)], torch.randn(1, WIDTH)
    fast = compiled(lambda model: model(x))
    fast(models[0])

    @torch.no_grad()
    def check(model):
        for _ in range(50):
            assert_same(fast(model), model(x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, models))
