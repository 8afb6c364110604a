"""The containers and objects among a graph's arguments and results."""

import collections
import copy
import dataclasses
import functools
import logging
import pickle
import sys
import types

import numpy as np
import pytest

import keyrail as kr

all_modes = pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])


def seq(n):
    return kr.arange(1.0, n + 1)


def reloaded(graph):
    return pickle.loads(pickle.dumps(graph))


# ---- Dataclasses


@dataclasses.dataclass
class Plain:
    w: object
    bias: object = None


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Strict:
    w: object
    bias: object = None


@dataclasses.dataclass
class Derived:
    w: object
    scale: dataclasses.InitVar[float] = 2.0
    bias: object = dataclasses.field(init=False, default=None)

    def __post_init__(self, scale):
        self.w = self.w * scale
        self.extra = self.w + 1

    @functools.cached_property
    def total(self):
        return self.w.sum()


@all_modes
@pytest.mark.parametrize("cls", [Plain, Strict, Derived])
def test_a_dataclass_is_a_container(mode, cls):
    def f(state):
        return [cls(w=state.w + getattr(state, "extra", 0) + getattr(state, "total", 0))]

    graph, state = kr.make_graph(f, mode)(cls(w=seq(2))), cls(w=seq(2) * 5)
    [expected], [found], [loaded] = f(state), graph(state), reloaded(graph)(state)
    assert type(found) is cls
    assert found.w.tolist() == loaded.w.tolist() == expected.w.tolist()
    assert (found.bias, type(loaded).__name__) == (None, cls.__name__)
    assert dataclasses.is_dataclass(loaded)
    assert graph.inputs[0].name == "state_w"
    with pytest.raises(kr.GuardError, match=rf"called as \({cls.__name__}\(w=_"):
        graph({"w": seq(2), "bias": None})


@pytest.mark.parametrize("cls", [Plain, Strict, Derived])
def test_gradients_have_the_structure_of_their_arguments(cls):
    found = kr.grad(lambda p: (p["layer"].w ** 2).sum())({"layer": cls(w=seq(2)), "off": None})
    assert (type(found["layer"]), found["layer"].bias, found["off"]) == (cls, None, None)
    assert found["layer"].w.tolist() == (cls(w=seq(2)).w * 2).tolist()


def test_a_field_can_be_dynamic_and_cannot_be_assigned():
    graph = kr.make_graph(lambda s: s.w * 2, "symbolic", dynamic={"s.w": 0})(Plain(seq(2), seq(2)))
    assert graph(Plain(seq(3), seq(2))).tolist() == [2, 4, 6]
    with pytest.raises(RuntimeError, match="or a dataclass"):
        kr.make_graph(lambda s: setattr(s, "w", s.w + 1))(Plain(seq(2)))


def test_a_dataclass_that_leads_back_to_itself():
    root = Plain(seq(2))
    root.bias = Plain(seq(2), root)
    assert kr.make_graph(lambda s: s.w + s.bias.bias.w)(root)(root).tolist() == [2, 4]


# ---- The order of dicts


def ab(a=1.0, b=10.0):
    return {"a": kr.full(2, a), "b": kr.full(2, b)}


def ba(a=1.0, b=10.0):
    return dict(reversed(ab(a, b).items()))


@all_modes
@pytest.mark.parametrize("form", [lambda g: g, reloaded, kr.Graph.optimize])
def test_a_dict_that_is_only_looked_up_takes_any_order(mode, form):
    def f(d):
        assert isinstance(d, dict) and type(d) in {dict} and len(d) == 2 and "x" in d
        return d["x"]["a"] - d["x"].copy().get("b") + d[1]["a"]

    graph = form(kr.make_graph(f, mode)({"x": ab(), 1: ab()}))
    assert graph({1: ba(100.0), "x": ba(2.0)}).tolist() == [92, 92]
    with pytest.raises(kr.GuardError, match="called as"):
        graph({1.0: ab(), "x": ab()})


@pytest.mark.parametrize(
    "values",
    [
        lambda d: list(d.values()),
        lambda d: [d[key] for key in d],
        lambda d: [x for _, x in d.items()],
        lambda d: [d[key] for key in reversed(d)],
        lambda d: [d[key] for key in sorted(d, key=len)],
        lambda d: list({**d}.values()),
        lambda d: list(dict(d).values()),
        lambda d: list((d | {}).values()),
        lambda d: list(d.copy().values()),
        lambda d: (lambda **named: list(named.values()))(**d),
        lambda d: list(kr.grad(lambda p: (p["a"] * p["b"]).sum())(d).values()),
        lambda d: kr.make_graph(lambda p: list(p.values()))(d)(d),
    ],
)
def test_a_dict_that_is_gone_through_keeps_its_order(values):
    def f(d):
        return kr.concat(values(d))

    graph = kr.make_graph(f)(ab())
    for each in (graph, reloaded(graph)):
        assert each(ab(3.0)).tolist() == f(ab(3.0)).tolist()
        with pytest.raises(kr.GuardError, match="went through the keys"):
            each(ba())


@pytest.mark.parametrize(
    "values", [lambda d: [d[key] for key in sorted(d)], lambda d: [x for _, x in sorted(d.items())]]
)
def test_a_dict_that_is_gone_through_sorted_takes_any_order(values):
    assert kr.make_graph(lambda d: kr.concat(values(d)))(ab())(ba()).tolist() == [1, 1, 10, 10]


def test_a_gradient_has_the_order_of_this_calls_argument():
    graph = kr.make_graph(kr.grad(lambda p: (p["a"] * p["b"]).sum()))(ab())
    for each in (graph, reloaded(graph)):
        found = each(ba())
        assert type(found) is dict
        assert [(key, x.tolist()) for key, x in found.items()] == [("b", [1, 1]), ("a", [10, 10])]


def test_the_order_of_keywords():
    graph = kr.make_graph(lambda **named: named["a"] - named.get("b"))(**ab())
    assert graph(**ba()).tolist() == [-9, -9]
    with pytest.raises(kr.GuardError, match="went through the keys"):
        kr.make_graph(lambda **named: kr.concat(list(named.values())))(**ab())(**ba())


# ---- Attributes


class Settings:
    offset = 0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def two(self):
        return 2

    @property
    def double(self):
        return self.scale * 2


class Slotted:
    __slots__ = ("other", "scale")

    def __init__(self, scale):
        self.scale = scale


@all_modes
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: Settings(scale=2), lambda s: s.scale, lambda s: setattr(s, "scale", 2.0)),
        (lambda: Settings(scale=1), lambda s: s.double, lambda s: setattr(s, "scale", 3)),
        (lambda: Settings(scale=2), lambda s: vars(s)["scale"], lambda s: delattr(s, "scale")),
        (Settings, lambda s: s.two(), lambda s: setattr(s, "two", lambda: 3)),
        (Settings, lambda s: s.offset + 2, lambda s: setattr(s, "offset", 1)),
        (Settings, lambda s: getattr(s, "scale", 2), lambda s: setattr(s, "scale", 3)),
        (lambda: Slotted(2), lambda s: s.scale, lambda s: setattr(s, "scale", 3)),
        (lambda: Settings(w=kr.full(2, 2.0)), lambda s: s.w, lambda s: setattr(s, "w", seq(2))),
        (lambda: Settings(all=[1, 1]), lambda s: sum(s.all), lambda s: s.all.append(1)),
        (
            lambda: Settings(all={"a": [Slotted(2)]}),
            lambda s: s.all["a"][0].scale,
            lambda s: setattr(s.all["a"][0], "scale", 3),
        ),
        (lambda: Plain(Slotted(2)), lambda s: s.w.scale, lambda s: setattr(s.w, "scale", 3)),
        (lambda: types.SimpleNamespace(n=2), lambda s: s.n, lambda s: setattr(s, "n", 3)),
        (lambda: type("Config", (), {"n": 2}), lambda s: s.n, lambda s: setattr(s, "n", 3)),
        (lambda: collections.defaultdict(int, n=2), lambda s: s["n"], lambda s: s.update(n=3)),
        (lambda: {1, 2}, len, lambda s: s.add(3)),
    ],
)
def test_what_is_read_from_an_object_is_guarded(mode, make, read, change):
    obj = make()
    graph = kr.make_graph(lambda x, s: x * read(s), mode)(seq(2), obj)
    graphs = [graph, graph.optimize(), kr.make_graph(graph, mode)(seq(2), obj)]
    assert [each(seq(2), obj).tolist() for each in graphs] == [[2, 4]] * 3
    change(obj)
    for each in graphs:
        with pytest.raises(kr.GuardError):
            each(seq(2), obj)


@all_modes
def test_what_is_not_read_from_an_object_stays_free(mode):
    def f(x, s):
        s.scratch = x * s.scale
        s.log.debug("tracing")
        return s.scratch + s.w

    settings = Settings(scale=2, step=0, w=seq(2), log=logging.getLogger(__name__))
    graph = kr.make_graph(f, mode)(seq(2), settings)
    assert "s.scale == 2" in graph.guards
    settings.step, settings.scratch = 1, None
    settings.w += 1
    assert graph(seq(2), settings).tolist() == [4, 7]


def test_a_trace_leaves_classes_as_they_were():
    with pytest.raises(ZeroDivisionError):
        kr.make_graph(lambda s: s.inner.scale / 0)(Settings(inner=Slotted(1)))
    assert "__getattribute__" not in {*vars(Settings), *vars(Slotted)}


def test_replacing_a_tensor_in_an_object_is_refused():
    with pytest.raises(RuntimeError, match=r"used s\.w and then replaced it"):
        kr.make_graph(lambda s: setattr(s, "w", s.w + 1))(Settings(w=seq(2)))


class Scaled(kr.Tensor):
    pass


def tagged(cls, **attributes):
    x = seq(2).as_subclass(cls)
    vars(x).update(attributes)
    return x


@all_modes
@pytest.mark.parametrize("cls", [Scaled, kr.Tensor])
def test_the_attributes_of_a_tensor_are_guarded(mode, cls):
    graph = kr.make_graph(lambda x: x * x.scale, mode)(tagged(cls, scale=2, name="a"))
    for each in (graph, reloaded(graph), kr.make_graph(graph, mode)(tagged(cls, scale=2))):
        assert each(tagged(cls, scale=2, name="b")).tolist() == [2, 4]
        with pytest.raises(kr.GuardError, match=r"\.scale == 2, but it is 3"):
            each(tagged(cls, scale=3))


@all_modes
def test_the_class_of_a_tensor_is_guarded(mode):
    trace = kr.make_graph(lambda x: x * isinstance(x, Scaled), mode)
    for traced, other in [(tagged(Scaled), seq(2)), (seq(2), tagged(Scaled))]:
        for graph in (trace(traced), reloaded(trace(traced))):
            with pytest.raises(kr.GuardError, match=r"type\(x\) is"):
                graph(other)


@all_modes
def test_a_result_keeps_its_class_and_attributes(mode):
    def f(x):
        y = x.as_subclass(Scaled)
        y.scale, y.others = 2, [x + 1]
        return y

    found = kr.make_graph(f, mode)(seq(2))(seq(2) * 2)
    assert (type(found), found.tolist(), found.scale) == (Scaled, [2, 4], 2)
    assert found.others[0].tolist() == [3, 5]


# ---- The rest


@pytest.mark.parametrize("route", ["global", "import"])
def test_a_real_trace_finds_an_input_in_a_module(route, monkeypatch):
    module = types.ModuleType("some_weights")
    module.w = seq(2)
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def imports(x):
        import some_weights

        return x - some_weights.w

    graph = kr.make_graph(imports if route == "import" else lambda x: x - module.w, "real")(
        module.w
    )
    with pytest.raises(kr.GuardError, match="also reach"):
        graph(seq(2) * 10)


def test_dynamic_takes_work_in_proportion_to_its_names():
    def calls(count):
        made = 0

        def profile(*_):
            nonlocal made
            made += 1

        dynamic, xs = {f"xs[{i}]": 0 for i in range(count)}, [seq(2) for _ in range(count)]
        sys.setprofile(profile)
        try:
            kr.make_graph(lambda xs: xs[0], "symbolic", dynamic=dynamic)(xs)
        finally:
            sys.setprofile(None)
        return made

    assert calls(200) < 5 * calls(50)


def test_what_describes_a_graph_cannot_be_changed():
    graph = kr.make_graph(lambda x: kr.concat([x, x]).sum([0]), "symbolic")(seq(2))
    node, value = graph.nodes[0], graph.inputs[0]
    for part, name in [(node, "op"), (node, "args"), (value, "shape"), (value.shape[0], "name")]:
        with pytest.raises(AttributeError, match="cannot change"):
            setattr(part, name, None)
        with pytest.raises(AttributeError, match="cannot change"):
            delattr(part, name)
    for items in (node.args[0], graph.nodes[1].args[1]):
        with pytest.raises(TypeError, match="cannot change"):
            items.append(0)
    assert node.args[0] == [value, value]


class Scaler:
    def __init__(self):
        self.scale = 2

    def apply(self, x):
        return x * self.scale

    def total(self, tree):
        return sum(map(self.total, tree.values())) if type(tree) is dict else tree


def count_leaves(tree):
    return sum(count_leaves(tree[k]) for k in sorted(tree)) if type(tree) is dict else 1


@all_modes
@pytest.mark.parametrize(
    "f",
    [
        lambda d: d["a"] * count_leaves(d),
        kr.functionalize(lambda d: d["a"] * count_leaves(d)),
        lambda d: Scaler().total(d),
        Scaler().total,
    ],
)
def test_a_function_that_tests_for_a_plain_dict_gets_one(f, mode):
    tree = {"a": seq(2), "b": seq(2)}
    assert kr.make_graph(f, mode)(tree)(tree).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("wrap", "f"),
    [
        (lambda s: s.apply, lambda x, apply: apply(x)),
        (lambda s: functools.partial(Scaler.apply, s), lambda x, apply: apply(x)),
        (lambda s: {s}, lambda x, items: next(iter(items)).apply(x)),
        (lambda s: types.MappingProxyType(vars(s)), lambda x, view: x * view["scale"]),
    ],
)
def test_an_object_behind_an_argument_is_guarded(wrap, f):
    scaler = Scaler()
    argument = wrap(scaler)
    graph = kr.make_graph(f)(seq(2), argument)
    assert graph(seq(2), argument).tolist() == [2, 4]
    scaler.scale = 3
    with pytest.raises(kr.GuardError, match="scale"):
        graph(seq(2), argument)


@pytest.mark.parametrize(
    ("kind", "f"),
    [
        (types.SimpleNamespace, lambda x, options: x * getattr(options, "gain", 2)),
        (Scaler, lambda x, options: x * vars(options).get("gain", 2)),
    ],
)
def test_an_attribute_that_was_missing_is_guarded(kind, f):
    options = kind()
    graph = kr.make_graph(f)(seq(2), options)
    assert graph(seq(2), options).tolist() == [2, 4]
    options.gain = 3
    with pytest.raises(kr.GuardError, match="gain"):
        graph(seq(2), options)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda s: type(s).gain, lambda s: setattr(type(s), "gain", 3)),
        (lambda s: s.of_class(), lambda s: setattr(type(s), "gain", 3)),
        (lambda s: copy.deepcopy(s).own_gain, lambda s: setattr(s, "own_gain", 3)),
        (lambda s: s.cached_gain, lambda s: setattr(s, "cached_gain", 3)),
        (lambda s: s.function.gain, lambda s: setattr(s.function, "gain", 3)),
    ],
)
def test_an_attribute_that_is_read_indirectly_is_guarded(read, change):
    class Settings:
        gain, instances = 2, 0
        of_class = classmethod(lambda cls: cls.gain)
        cached_gain = functools.cached_property(lambda self: 2)

    settings = Settings()
    settings.own_gain, settings.function = 2, lambda: None
    settings.function.gain = 2
    graph = kr.make_graph(lambda x, s: x * read(s))(seq(2), settings)
    Settings.instances += 1
    assert graph(seq(2), settings).tolist() == [2, 4]
    change(settings)
    with pytest.raises(kr.GuardError, match="gain"):
        graph(seq(2), settings)


def with_gain(base, value, gain):
    obj = TAGGED[base](value)
    obj.gain = gain
    return obj


Pair = collections.namedtuple("Pair", "a b")
TAGGED = {base: type("Tagged", (base,), {}) for base in (float, int, str)}


@all_modes
@pytest.mark.parametrize("base", TAGGED)
@pytest.mark.parametrize("wrap", [lambda obj: [obj], lambda obj: {obj: 0}, lambda o: {(o,): 0}])
def test_the_attributes_of_a_number_or_a_key_are_guarded(mode, base, wrap):
    def f(x, holder):
        [obj] = holder
        return x * (obj[0] if type(obj) is tuple else obj).gain

    traced = with_gain(base, 1, 2)
    graph = kr.make_graph(f, mode)(seq(2), wrap(traced))
    assert graph(seq(2), wrap(with_gain(base, 1, 2))).tolist() == [2, 4]
    for other in (with_gain(base, 1, 3), with_gain(base, 5, 2)):
        with pytest.raises(kr.GuardError):
            graph(seq(2), wrap(other))
    traced.gain = 3
    with pytest.raises(kr.GuardError, match="gain"):
        graph(seq(2), wrap(traced))


def test_a_named_tuple_keeps_its_attributes():
    pair = type("Tagged", (Pair,), {})(seq(2), 1)
    pair.gain = 2
    graph = kr.make_graph(lambda p: p.a * getattr(p, "gain", 1))(pair)
    assert graph(pair).tolist() == [2, 4]
    pair.gain = 3
    with pytest.raises(kr.GuardError, match="gain"):
        graph(pair)


def test_a_cached_property_of_a_dataclass_has_to_be_current():
    def f(state):
        return state.total * 2

    state = Derived(w=seq(2))
    graph = kr.make_graph(f)(state)
    assert f(state).item() == graph(state).item() == 12
    state.total = state.total + 1
    for call in (graph, kr.make_graph(f), kr.grad(f)):
        with pytest.raises(kr.GuardError, match="total holds another value"):
            call(state)


def test_the_methods_of_dict_itself_show_the_order():
    graph = kr.make_graph(lambda d: kr.concat(list(dict.values(d))))({"a": seq(1), "b": seq(2)})
    assert graph({"a": seq(1) * 5, "b": seq(2)}).tolist() == [5, 1, 2]
    with pytest.raises(kr.GuardError):
        graph({"b": seq(2), "a": seq(1)})


@all_modes
def test_an_array_in_an_object_is_read_again_or_guarded(mode):
    held = types.SimpleNamespace(operand=np.ones(2), table=np.ones(2))
    graph = kr.make_graph(lambda x, h: x * h.operand + float(h.table[0]), mode)(seq(2), held)
    held.operand[:] = 2
    assert graph(seq(2), held).tolist() == [3, 5]
    held.table[0] = 2
    with pytest.raises(kr.GuardError, match=r"h\.table holds the same elements"):
        graph(seq(2), held)


@all_modes
def test_an_attribute_that_a_tensor_lacked_is_guarded(mode):
    graph, x = kr.make_graph(lambda x: x * getattr(x, "gain", 1), mode)(seq(2)), seq(2)
    x.other = 2
    assert graph(x).tolist() == reloaded(graph)(x).tolist() == [1, 2]
    x.gain = 2
    for each in (graph, reloaded(graph)):
        with pytest.raises(kr.GuardError, match=r"x\.gain does not exist"):
            each(x)


@pytest.mark.parametrize("ask", [lambda x: x.is_fake, lambda x: (x + 1).is_fake])
def test_is_fake_is_guarded(ask):
    def f(x):
        return x[:1] if ask(x) else x * 2

    assert kr.make_graph(f, "real")(seq(2))(seq(2)).tolist() == [2, 4]
    graph = kr.make_graph(f)(seq(2))
    for each in (graph, reloaded(graph)):
        with pytest.raises(kr.GuardError, match="is_fake"):
            each(seq(2))
        with kr.fake_mode():
            assert each(seq(2)).shape == (1,)
