"""Files that are damaged, newer, or written for other operators."""

import json
import os
import random
import subprocess
import sys

import by_hand as hand
import pytest
from by_hand import FALSE, NONE, TRUE, integer, items, new_value, number, operator, value

import keyrail as kr

X = kr.arange(6.0).reshape(2, 3)
SUM = [("axis", NONE), ("dtype", NONE), ("keepdims", FALSE)]
EXP = [operator("exp", "x")]
SAME = new_value((2, 3), (3, 1))


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "g.krg").write_bytes(data)
        return kr.load_graph(tmp_path / "g.krg", **options)

    return load


@pytest.fixture
def good(tmp_path):
    weight = kr.arange(3.0)
    kr.make_graph(lambda x: {"y": x * weight + 1})(X).save(tmp_path / "good.krg")
    return (tmp_path / "good.krg").read_bytes()


def one_node(operators, *terms, **options):
    return hand.file(hand.program(operators, [number(0) + b"".join(terms)], **options))


def test_the_documented_format_is_the_real_one(load):
    graph = load(one_node(EXP, value(0), SAME))
    assert graph(X).tolist() == kr.exp(X).tolist()


def with_premises(interface="", **premises):
    program = hand.program(EXP, [number(0) + value(0) + SAME], interface=interface)
    return hand.file(program + hand.premises(**premises), version=2)


def test_the_documented_premises_are_the_real_ones(load):
    graph = load(with_premises(strides=[0], read_only=[(0, 1)], autocast_matters=hand.YES))
    assert {"x.readonly", "autocast is off"} <= set(graph.guards)
    assert "x.stride() == (3, 1), even along axes of size 1" in graph.guards
    with pytest.raises(ValueError, match="corrupted"):
        load(with_premises(sharings=[(0, 1, 0)]))


@pytest.mark.parametrize(
    "fields",
    [
        {"attributes": [["x.n", 1, "n"]]},
        {"autograd": [["x", 0, "detach", True]]},
        {"classes": [[5, "Scaled"]]},
        {"unordered": [3]},
        {"result": ["dataclass", "Box", ["y=print()"], ["y", ["slot"]]]},
        {"result": ["dataclass", "Box", ["y"], ["__dict__", ["slot"]]]},
    ],
)
def test_bad_guards_and_dataclasses_in_the_interface(load, fields):
    good = {"parameters": None, "args": ["tuple", ["slot"]], "kwargs": ["dict"], "result": ["slot"]}
    assert load(with_premises(json.dumps(good)))(X).shape == (2, 3)
    with pytest.raises(ValueError, match="its interface is not valid"):
        load(with_premises(json.dumps(good | fields)))


def test_every_truncation_says_so(load, good):
    for size in range(len(good)):
        with pytest.raises(ValueError, match=f"g.krg: the graph file is truncated: it has {size} "):
            load(good[:size])
    with pytest.raises(ValueError, match="corrupted: 1 bytes follow its end"):
        load(good + b"\0")


def test_every_changed_byte_says_so(load, good):
    for at in range(len(good)):
        with pytest.raises(ValueError, match="corrupted"):
            load(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])


def test_newer_and_foreign_files(load):
    with pytest.raises(
        ValueError, match=r"format version 3, which needs a newer Keyrail.*version 2$"
    ):
        load(hand.file(b"anything", version=3))
    with pytest.raises(ValueError, match="not a Keyrail graph file"):
        load(b"PK\3\4" + bytes(100))


def test_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        kr.load_graph(tmp_path / "missing")
    with pytest.raises(IsADirectoryError):
        kr.load_graph(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        kr.load_graph(tmp_path / "pipe")
    with pytest.raises(ValueError, match="null byte"):
        kr.load_graph("a\0b")
    with pytest.raises(TypeError):
        kr.load_graph(3)


def test_a_schema_that_has_grown_gets_its_defaults(load):
    older = [operator("sum", "x", SUM[0])]
    graph = load(one_node(older, value(0), items(integer(1)), new_value((2,), (1,))))
    assert graph(X).tolist() == [3, 12]
    assert graph.nodes[0].args[2:] == (None, False)


def test_an_argument_from_the_future_has_to_be_at_its_default(load):
    newer = [operator("sum", "x", *SUM, ("compensated", FALSE))]
    args, result = [value(0), NONE, NONE, FALSE], new_value((), ())
    assert load(one_node(newer, *args, FALSE, result))(X).item() == 15
    with pytest.raises(kr.PluginError, match="'compensated' of sum, which needs a newer version"):
        load(one_node(newer, *args, TRUE, result))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            operator("acme::blur", "x", plugin="acme"),
            "acme::blur from the plugin 'acme', which is not",
        ),
        (operator("mine::blur", "x", plugin=""), "mine::blur, which the program that saved it"),
        (operator("blur", "x"), "blur, which needs a newer version of the plugin 'ops'"),
        (operator("exp", "y"), r"written for the operator exp\(as it was\), but here it is exp\(T"),
        (operator("exp", "x!"), "written for the operator"),
        (operator("exp", "x", aliases=[1]), "written for the operator"),
        (operator("exp", "x", aliases=[0, 0]), "written for the operator"),
        (operator("add", "x1"), "written for the operator"),
    ],
)
def test_missing_and_different_operators(load, other, message):
    with pytest.raises(kr.PluginError, match=message):
        load(one_node([other], value(0), SAME))


def test_a_missing_device(load):
    data = one_node(EXP, value(0), SAME, device="acme:0")
    with pytest.raises(kr.PluginError, match="needs the device 'acme', whose plugin is not loaded"):
        load(data)
    assert load(data, device="cpu")(X).tolist() == kr.exp(X).tolist()


def test_a_file_cannot_call_a_service(load):
    threads = kr.get_num_threads()
    service = [operator("cpu::set_num_threads", "count", plugin="cpu", aliases=[])]
    with pytest.raises(ValueError, match="a graph cannot call cpu::set_num_threads"):
        load(one_node(service, integer(threads + 1), outputs=[value(0)]))
    assert kr.get_num_threads() == threads


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (one_node(EXP, value(0), new_value((2, 4), (4, 1))), r"0 \(exp\).*gives float64\[2, 3\]"),
        (
            one_node(EXP, value(0), new_value((2, 3), (1, 2))),
            r"not float64\[2, 3\] with strides \(1",
        ),
        (one_node(EXP, value(0), new_value((2, 3), (3, 1), hand.FLOAT32)), "not float32"),
        (
            one_node([operator("matmul", "x1", "x2")], value(0), value(0), SAME),
            "inner sizes 3 and 2",
        ),
        (one_node(EXP, value(1), SAME), "there is no value 1"),
        (one_node(EXP, items(), SAME), "the types in node 0 do not fit exp"),
        (one_node(EXP, value(0), NONE), "the types in node 0 do not fit exp"),
        (one_node(EXP, SAME, SAME), "misplaced"),
        (one_node(EXP, b"\14\1" * 100), "nested too deeply"),
        (one_node(EXP, b"\14" + number(2**30)), "too small to hold 1073741824 more items"),
        (one_node(EXP, value(0), SAME, blocks=[number(1) + number(2**40)]), "larger than itself"),
        (one_node(EXP, value(0), SAME, x=hand.source("x; y", b"")), "'x; y' is not an identifier"),
        (
            one_node(EXP, value(0), SAME, x=hand.source("x", hand.layout([-1], [1]))),
            "negative size",
        ),
        (one_node(EXP, value(0), SAME, interface="{"), "interface is not valid"),
        (one_node(EXP, value(0), SAME, interface="[" * 3000), "interface is not valid"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_files_that_lie_with_good_checksums(load, data, message):
    with pytest.raises(ValueError, match=f"corrupted: .*{message}"):
        load(data)


def test_a_write_to_a_tangled_view_does_not_hold_up_loading(load):
    rng = random.Random(0)
    described = [2] * 40, [rng.randrange(2**50, 2**51) for _ in range(40)]
    x = hand.source("x", hand.layout(*described))
    graph = load(
        one_node([operator("exp_", "x!", aliases=[1])], value(0), new_value(*described), x=x)
    )
    assert len(graph.nodes) == 1


def test_damaged_interfaces_load_or_are_refused(load):
    trees = [None, 1, "x", [], {}, ["slot"], ["integer"], ["int", "z"], ["float", "0x1p9999"]]
    trees += [
        ["tuple"],
        ["tuple", ["slot"]],
        ["dict"],
        ["dict", [["list"], None]],
        ["type", "exec"],
    ]
    trees += [["named_tuple", "a b", ["c"], ["slot"]], ["named_tuple", "P", ["x=1"], ["slot"]]]
    trees += [["numpy", "object", "00"], ["dtype", "asarray"], ["range", "a"], [["x", "*", True]]]
    good = {"parameters": None, "args": ["tuple", ["slot"]], "kwargs": ["dict"], "result": ["slot"]}
    loaded = 0
    for key in good:
        for tree in trees:
            data = one_node(EXP, value(0), SAME, interface=json.dumps(good | {key: tree}))
            try:
                load(data)(X)
                loaded += 1
            except ValueError as error:
                assert "interface is not valid" in str(error)
    assert 4 <= loaded <= 12


def test_a_large_file_is_refused_in_little_memory(tmp_path, good):
    path = tmp_path / "large.krg"
    path.write_bytes(good)
    os.truncate(path, 2**36)
    script = f"""
import sys; sys.path[:] = {sys.path!r}
import keyrail as kr
try:
    kr.load_graph({str(path)!r})
except ValueError as error:
    print("follow its end" in str(error))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    refused, kilobytes = subprocess.check_output([sys.executable, "-c", script]).split()
    assert refused == b"True"
    assert int(kilobytes) < 100_000
