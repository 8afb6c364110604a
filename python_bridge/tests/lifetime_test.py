"""A tensor's object lasts as long as the tensor, and no longer."""

import gc
import sys
import weakref

import numpy as np
import pytest
from support import dies_soon, output_of
from wrappers import Opaque, Tagged, Wrapper

import keyrail as kr

probe = kr.ops.probe


class Slotted(kr.Tensor):
    __slots__ = ("note",)


class Note:
    pass


MAKERS = {
    "plain": lambda: kr.ones(2),
    "tagged": lambda: kr.ones(2).as_subclass(Tagged),
    "slotted": lambda: kr.ones(2).as_subclass(Slotted),
    "wrapper": lambda: Wrapper(kr.ones(2)),
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture(autouse=True)
def only_explicit_collections():
    gc.disable()
    yield
    gc.enable()


@each_kind
@pytest.mark.parametrize("hold", ["nothing", "weakly", "in a cycle"])
def test_the_object_survives_a_trip(make, hold):
    x = make()
    x.note = Note()
    x.note.owner = x if hold == "in a cycle" else None
    weak = weakref.ref(x) if hold != "nothing" else None
    identity, note, box = (id(x), type(x)), weakref.ref(x.note), probe.new_box([x])
    for _ in range(3):
        del x
        gc.collect()
        [x] = probe.open_box(box)
        assert (id(x), type(x)) == identity and x.note is note() and x.tolist() == [1, 1]
        assert weak is None or weak() is x
    del x, box
    gc.collect()
    assert note() is None


@pytest.mark.parametrize("end", ["del", "box", "thread"])
def test_no_collection_is_needed_without_a_cycle(end):
    array = np.ones(2)
    freed, x = weakref.ref(array), Wrapper(kr.asarray(array)) + 0
    x.source = kr.asarray(array)
    box = probe.new_box(x if end != "del" else None)
    del array, x
    assert (freed() is None) == (end == "del")
    if end == "thread":
        probe.empty_box_on_thread(box)
        assert dies_soon(freed)
    del box
    assert freed() is None


def test_del_runs_once_at_the_real_end():
    ends = []
    cls = type("Noisy", (kr.Tensor,), {"__del__": lambda self: ends.append(self.tolist())})
    box = probe.new_box(kr.ones(1).as_subclass(cls))
    gc.collect()
    assert type(probe.open_box(box)) is cls and ends == []
    del box
    gc.collect()
    assert ends == [[1]]


@each_kind
@pytest.mark.parametrize("generation", [0, 2])
def test_a_cycle_through_attributes_is_collected(make, generation):
    x, y = make(), make()
    x.note, y.note = y, x
    weak = weakref.ref(x)
    del x, y
    gc.collect(generation)
    assert weak() is None


def test_a_long_chain_is_freed_with_little_stack():
    last = kr.ones(1)
    first = weakref.ref(last)
    for _ in range(50_000):
        last, earlier = last[...], last
        last.earlier = earlier
    del last, earlier
    assert first() is None


def test_a_collection_during_a_dispatch():
    garbage = []

    class Collecting(Opaque):
        @classmethod
        def __keyrail_dispatch__(cls, op, args, kwargs):
            result = super().__keyrail_dispatch__(op, args, kwargs)
            cycle = cls(kr.ones(1))
            cycle.itself = cycle
            garbage.append(weakref.ref(cycle))
            del cycle
            gc.collect()
            return result

    # Only the executor holds the values between these nodes.
    graph = kr.make_graph(lambda x: (x + 1) * (x + 2))(kr.ones(2))
    [result] = kr.ops.proxy.run(graph._handle, [Collecting(kr.ones(2))])
    assert type(result) is Collecting and result.inner.tolist() == [6, 6]
    assert [weak() for weak in garbage] == [None] * 3


def test_the_collector_is_spared_plain_tensors():
    x = kr.ones(2) + 1
    assert not gc.is_tracked(x)
    x.note = 1
    assert gc.is_tracked(x)


def test_a_sleeping_object_is_harmless_to_one_who_finds_it():
    cls = type("Sleeper", (kr.Tensor,), {})
    box = probe.new_box(kr.ones(2).as_subclass(cls))
    [found] = [x for x in gc.get_objects() if type(x) is cls]
    del box
    assert found.shape == (0,)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="needs _interpreters")
def test_another_interpreter_sees_the_tensor_but_not_its_object():
    program = """
        import _interpreters, sys
        import keyrail as kr
        from keyrail import _core

        class Mine(kr.Tensor):
            @classmethod
            def __keyrail_dispatch__(cls, op, args, kwargs):
                raise AssertionError

        x = kr.ones(2).as_subclass(Mine)
        x.note = "mine"
        box = kr.ops.probe.new_box([x, kr.Tensor.make_wrapper(Mine, (2,)), kr.ones(1)])
        del x
        _core.mode_push("log", box)  # The thread carries it across.
        other = _interpreters.create("legacy")
        failure = _interpreters.exec(other, f'''if True:
            import sys
            sys.path[:] = {sys.path!r}
            import keyrail as kr
            box = kr._core.mode_top("log")
            kr._core.mode_pop("log", box)
            x, wrapper, plain = kr.ops.probe.open_box(box)
            plain.note = "theirs"
            assert type(x) is type(wrapper) is kr.Tensor and vars(x) == dict()
            assert (x + 1).tolist() == [2, 2]
            try:
                wrapper + 1
            except kr.DataDependentError as error:
                print("no data" in str(error), flush=True)
        ''')
        assert failure is None, failure
        assert not hasattr(kr.ops.probe.open_box(box)[2], "note")
        _interpreters.destroy(other)
        x, _, plain = kr.ops.probe.open_box(box)
        print(type(x).__name__, x.note, vars(plain))
    """
    assert output_of(program) == "True\nMine mine {}"


def test_a_collection_surveys_nothing_until_a_cycle_could_pass_through_the_runtime():
    program = """
        import gc, sys
        import keyrail as kr
        surveys = []
        sys.addaudithook(lambda event, _: event == "gc.get_objects" and surveys.append(event))
        x = kr.ones(2).requires_grad_()
        (x * x).sum().backward()
        gc.collect()
        print(bool(surveys))
        x.register_hook(print)
        gc.collect()
        print(bool(surveys))
    """
    assert output_of(program).split() == ["False", "True"]
