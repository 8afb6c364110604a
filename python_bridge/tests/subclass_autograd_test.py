"""Subclasses under autograd, and cycles that pass through its graph."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from wrappers import Tagged, Wrapper

import keyrail as kr


def leaf():
    return kr.asarray([1.0, 2.0]).requires_grad_()


def test_gradients_pass_through_both_kinds():
    x = leaf()
    (x.as_subclass(Tagged) * x).sum().backward()
    wrapper = Wrapper(kr.asarray([1.0, 2.0])).requires_grad_()
    (wrapper * wrapper).sum().backward()
    assert x.grad.tolist() == wrapper.grad.tolist() == [2, 4]
    assert type(wrapper.grad) is Wrapper and not wrapper.inner.requires_grad


def test_overwriting_a_saved_wrapper_is_noticed():
    scale = Wrapper(kr.ones(2))
    y = (leaf() * scale).sum()
    scale[0] = 5
    with pytest.raises(RuntimeError, match="multiply"):
        y.backward()


def test_a_fake_wrapper_keeps_its_flags_and_leaves_the_real_grad_alone():
    x = Wrapper(kr.ones(2)).requires_grad_()
    examples = [x, x * 2, Wrapper(kr.ones(2))]
    with kr.fake_mode() as mode:
        for convert in (mode.from_tensor, lambda x: mode.symbolic(x, "x")):
            flags = [(type(y), y.requires_grad, y.is_leaf) for y in map(convert, examples)]
            assert flags == [(Wrapper, True, True), (Wrapper, True, False), (Wrapper, False, True)]
        (x * x).sum().backward()
    assert x.grad is None and mode.from_tensor(x).grad.is_fake


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_a_wrappers_backward_pass_traces(mode):
    def gradient(x):
        return kr.autograd.grad((x * x).sum(), [x])[0]

    graph = kr.make_graph(gradient, mode)(Wrapper(kr.ones(2)).requires_grad_())
    assert graph(Wrapper(kr.asarray([3.0, 4.0]))).tolist() == [6, 8]


def hook_on_itself(x):
    x.register_hook(lambda grad: x * 0 + grad)


def hook_on_a_shared_node(x):
    y = x * 2
    z = y * y
    y.register_hook(lambda grad: (x, y, z)[0] * 0 + grad)
    x.register_hook(lambda grad: (y, z, None)[2])


def hook_on_a_node(x):
    node = (x * x).grad_fn
    node.register_prehook(lambda grads: (x, node, None)[2])


def hook_with_its_handle(x):
    x.handle = x.register_hook(lambda grad: x.handle.remove())


def result_as_an_attribute(x):
    x.square = x * x


def gradient_with_an_owner(x):
    x.grad = kr.zeros(2)
    x.grad.owner = x


@pytest.mark.parametrize(
    "tie",
    [
        *(hook_on_itself, hook_on_a_shared_node, hook_on_a_node, hook_with_its_handle),
        *(result_as_an_attribute, gradient_with_an_owner),
    ],
)
def test_a_cycle_is_collected_but_not_while_a_graph_needs_it(tie):
    x = leaf()
    tie(x)
    weak, loss = weakref.ref(x), (x * 3).sum()
    is_hooked = tie in (hook_on_itself, hook_on_a_shared_node, hook_with_its_handle)
    del x
    gc.collect()
    assert (weak() is not None) == is_hooked
    x = weak()  # Once a hook has removed itself, any collection may take the tensor.
    loss.backward()
    assert not is_hooked or x.grad.tolist() == [3, 3]
    del x, loss
    gc.collect()
    assert weak() is None


def test_a_collection_in_a_hook_frees_garbage_and_spares_the_running_pass():
    x, seen = leaf(), []

    def build():
        y = x * 2
        y.register_hook(lambda grad: seen.append(y.tolist()))
        z = y * 3
        z.register_hook(lambda grad: seen.append(gc.collect() > 0 and z.shape))
        return z.sum()

    gc.disable()
    try:
        loss, garbage = build(), leaf()
        hook_on_itself(garbage)
        weak = weakref.ref(garbage)
        del garbage
        loss.backward()
    finally:
        gc.enable()
    assert (seen, weak(), x.grad.tolist()) == ([(2,), [2, 4]], None, [6, 6])


def test_constant_collections_lose_nothing_while_threads_run_backward():
    def step(scale):
        x = kr.ones(40_000).requires_grad_()
        y = Wrapper(kr.ones(40_000)) * x
        y.scale, y.itself = scale, y
        y.register_hook(lambda grad: grad * y.scale)
        loss = y.sum()
        loss.backward()
        return x.grad[0].item(), weakref.ref(y)

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 1, 1000)
    try:
        with ThreadPoolExecutor(3) as pool:
            grads, weak = zip(*pool.map(step, range(30)), strict=True)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert list(grads) == list(range(30)) and [each() for each in weak] == [None] * 30


@pytest.mark.parametrize("make", [Wrapper, lambda x: x.as_subclass(Tagged)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_deep_copy_or_a_pickle_is_a_new_leaf(make, clone):
    x = make(kr.ones(2)).requires_grad_()
    y = clone(x)
    (y * 3).sum().backward()
    assert type(y) is type(x) and y.grad.tolist() == [3, 3] and x.grad is None
