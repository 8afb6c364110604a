"""What is saved comes back."""

import copy
import enum
import fcntl
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from by_hand import crc32c

import keyrail as kr

Point = namedtuple("Point", ["x", "y"])
X = kr.arange(6.0).reshape(2, 3)


@pytest.fixture
def again(tmp_path):
    def again(graph, **options):
        graph.save(tmp_path / "g.krg")
        loaded = kr.load_graph(tmp_path / "g.krg", **options)
        assert options or (str(loaded), loaded.guards) == (str(graph), graph.guards)
        return loaded

    return again


def layout_of(x):
    return x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.readonly


@pytest.mark.parametrize("device", ["cpu", "mtia:1"])
def test_constants_keep_their_bits_layouts_and_sharing(again, device):
    base = (
        kr.asarray(np.random.default_rng(0).integers(0, 256, 96, dtype=np.uint8)).copy().to(device)
    )
    dtypes = [kr.bfloat16, kr.float16, kr.float32, kr.float64, kr.complex128, kr.uint64, kr.int8]
    views = [base.view(dtype)[1:][::-2] for dtype in dtypes]
    views += [kr.broadcast_to(base[3:5], (4, 2)), base[90:90], base.reshape(8, 12).T, base[7, ...]]
    apart = kr.zeros((0, 3), device=device)
    loaded = again(kr.make_graph(lambda: [*views, apart])())()
    assert list(map(layout_of, loaded)) == list(map(layout_of, [*views, apart]))
    assert all(kr.shares_storage(x, loaded[0]) for x in loaded[:-1])
    assert not kr.shares_storage(loaded[0], base)
    assert loaded[-3].T.reshape(-1).tolist() == base.tolist()


def test_state_goes_on_from_where_it_was_saved(again):
    total, rng = kr.zeros(4), kr.random.default_rng(3)
    head = total[:2]

    def f(x):
        total.add_(x + rng.normal(size=4))
        return head * 1

    graph = kr.make_graph(f)(kr.ones(4))
    graph(kr.ones(4))
    loaded = again(graph)
    later = [loaded(kr.ones(4)).tolist() for _ in range(2)]
    assert later == [graph(kr.ones(4)).tolist() for _ in range(2)]


def test_separate_imports_of_one_array_still_overlap(again):
    array = np.arange(8.0)
    p, q = kr.asarray(array[2:7]), kr.asarray(array[:4])
    loaded = again(kr.make_graph(lambda x: (p.add_(x), q + 0)[1])(kr.ones(5)))
    assert loaded(kr.ones(5)).tolist() == [0, 1, 3, 4]
    assert array.tolist() == list(range(8))

    by_offset = kr.make_graph(lambda: (q.add_(1), p.as_strided((2,), (1,), 0) + 0)[1])()
    with pytest.raises(NotImplementedError, match="import the memory once"):
        again(by_offset)
    assert again(kr.make_graph(lambda: q.sum() + p[0])())().item() == 8


def test_only_the_pages_that_the_graph_can_reach_are_saved(again, tmp_path):
    large = kr.arange(1e6)
    row = large[500_000:500_003]
    graph = kr.make_graph(lambda x: x + row[::-1])(X)
    assert again(graph)(X).tolist() == graph(X).tolist()
    assert (tmp_path / "g.krg").stat().st_size < 10_000
    graph = kr.make_graph(lambda: row.as_strided((2,), (999_999,), 0) + 0)()
    assert again(graph)().tolist() == [0, 999_999]
    assert again(graph, device="mtia")().tolist() == [0, 999_999]


def test_containers_and_plain_values(again):
    plain = [None, True, 10**30, -0.0, float("nan"), 1 - 2j, "é\ud800\0", b"\xff", kr.int8]
    plain += [
        kr.Device("cuda:1"),
        float,
        range(3),
        np.float32(0.1),
        slice(1, None),
        ...,
        frozenset("ab"),
    ]

    def f(point, options, /, scale=2, *rest, named):
        y = point.x * scale + options[1, "a"][0] + named
        return {"y": Point(y, [y + 1, None]), 3: OrderedDict(z=rest)}

    args = [Point(X, "y"), {(1, "a"): [X]}, 3, *plain]
    graph = again(kr.make_graph(f)(*args, named=X))
    result = graph(*args, named=X)
    assert repr(result) == repr(f(*args, named=X))
    with pytest.raises(kr.GuardError, match="scale == 3"):
        graph(*args[:2], 4, *plain, named=X)
    with pytest.raises(kr.GuardError, match="called as"):
        graph((X, "y"), *args[1:], named=X)
    assert repr(again(graph)(*args, named=X)) == repr(result)


def test_arguments_can_still_be_named(again):
    graph = again(kr.make_graph(lambda x, y: x - y)(X, X + 0))
    assert graph(y=X, x=X * 2).tolist() == X.tolist()


def test_symbolic_sizes_integers_and_sizes_from_data(again):
    def f(x, n):
        picked = x[x > 1]
        count = (x > 2).sum().item()
        return picked[:, None] * x[:n], kr.zeros(count), x.shape[0] * 2 + n, x.shape[0] / 4

    graph = again(kr.make_graph(f, "symbolic")(kr.arange(5.0), 3))
    for x, n in (kr.arange(9.0), 4), (kr.zeros(6), 2):
        assert repr(graph(x, n)) == repr(f(x, n))


def test_sizes_from_data_that_have_to_be_just_so(again):
    def f(x, y):
        kr.assume(y[y > 0].shape[0] * 7 % 1000 == 1)  # No likely number meets that.
        return x[x > 0] + kr.arange(40.0), y[y > 0] * 2

    args = kr.ones(40), kr.ones(143)
    assert repr(again(kr.make_graph(f)(kr.ones(40), kr.ones(143)))(*args)) == repr(f(*args))


def test_values_that_a_real_trace_read_stay_guards(again):
    graph = again(kr.make_graph(lambda x: x * x[0, 1].item() + sum(x[1].tolist()), "real")(X))
    assert graph(X).tolist() == (X + 12).tolist()
    with pytest.raises(kr.GuardError, match="other values"):
        graph(X * kr.asarray([[1], [2]]))


def test_a_long_graph(again):
    def f(x):
        for _ in range(20_000):
            x = x + 1
        return x

    assert again(kr.make_graph(f)(X))(X).tolist() == (X + 20_000).tolist()


def test_pickle_and_copy():
    total = kr.zeros(3)
    graph = kr.make_graph(lambda x, k: {"total": total.add_(x[0] * k)}, "symbolic", dynamic=["k"])(
        X, 2
    )
    for other in pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph):
        assert other(X, 3)["total"].tolist() == [0, 3, 6]
    assert total.tolist() == [0, 0, 0]
    assert copy.copy(graph)(X, 1)["total"] is total


def test_a_graph_always_gives_the_same_bytes(again, tmp_path):
    a, b = kr.ones(3), kr.zeros(3)
    loaded = again(kr.make_graph(lambda x: x * b + a + kr.asarray([1, 2, 3]))(X))
    first = (tmp_path / "g.krg").read_bytes()
    again(loaded)
    assert (tmp_path / "g.krg").read_bytes() == first


def test_modes_do_not_see_saving_and_loading(again):
    weight = kr.ones(3)
    graph = kr.make_graph(lambda x: x + weight)(X)
    with kr.fake_mode():
        loaded = again(graph)
    assert loaded(X).tolist() == (X + 1).tolist()
    # The storage does not have the new values yet.
    with pytest.raises((kr.DataDependentError, BufferError, RuntimeError), match="share"):
        kr.functionalize(lambda: (weight.add_(1), again(graph)))()


def test_what_a_file_cannot_hold_leaves_the_old_one(tmp_path):
    path = tmp_path / "g.krg"
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=r"cannot hold how\[0\], an object of type Color"):
        kr.make_graph(lambda x, how: x)(X, [enum.Enum("Color", "RED").RED]).save(path)
    with kr.fake_mode():
        weight = kr.ones(3)
    with pytest.raises(kr.DataDependentError, match=r"^save: .* c0, float64\[3\], is fake"):
        kr.make_graph(lambda x: x + weight)(X).save(path)
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["g.krg"]


def test_a_write_that_fails_half_way_leaves_the_old_file(tmp_path):
    path, weight = tmp_path / "g.krg", kr.ones(100_000)
    path.write_bytes(b"old")
    graph = kr.make_graph(lambda: weight + 1)()
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            graph.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["g.krg"]


def test_a_save_that_is_killed_leaves_nothing_after_the_next(tmp_path):
    script = """if True:
        import resource, signal, sys
        import keyrail as kr
        weight = kr.ones(100_000)
        graph = kr.make_graph(lambda: weight + 1)()
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        graph.save(sys.argv[1])
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "g.krg"], check=False)
    assert done.returncode == -signal.SIGXFSZ
    kr.make_graph(kr.exp)(X).save(tmp_path / "g.krg")
    assert os.listdir(tmp_path) == ["g.krg"]


def test_a_save_removes_abandoned_files_and_spares_those_being_written(tmp_path):
    (tmp_path / ".keyrail-2.tmp").write_bytes(b"abandoned")
    with open(tmp_path / ".keyrail-0.tmp", "wb") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        kr.make_graph(kr.exp)(X).save(tmp_path / "g.krg")
    assert sorted(os.listdir(tmp_path)) == [".keyrail-0.tmp", "g.krg"]


def test_saving_keeps_links_and_permissions(tmp_path):
    graph, target, link = kr.make_graph(kr.exp)(X), tmp_path / ("é" * 127), tmp_path / "link"
    link.symlink_to(target.name)
    graph.save(link)
    target.chmod(0o640)
    graph.save(os.fsencode(link))
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert str(kr.load_graph(str(link))) == str(graph)

    with pytest.raises(FileNotFoundError, match="nowhere"):
        graph.save(tmp_path / "nowhere" / "g.krg")
    with pytest.raises(IsADirectoryError):
        graph.save(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        graph.save(tmp_path / "pipe")


def test_an_operator_of_ones_own_has_to_be_defined_where_the_file_is_loaded(again, tmp_path):
    op = kr.library.define("file_test::triple(Tensor x) -> Tensor")
    kr.library.impl(op, "shape", kr.empty_like)
    kr.library.impl(op, "composite", lambda x: x * 3)
    graph = kr.make_graph(lambda x: op(x) + op(x))(X).optimize()
    assert [node.op for node in graph.nodes] == [op, kr.ops.add]
    assert again(graph)(X).tolist() == (X * 6).tolist()
    command = [sys.executable, "-m", "keyrail", "show", tmp_path / "g.krg"]
    shown = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (shown.returncode, "file_test::triple" in shown.stderr) == (1, True)


@pytest.mark.parametrize("size", [3071, 3072, 3095, 50_001])
def test_the_checksum_of_long_data_is_crc32c(tmp_path, size):
    data = np.random.default_rng(size).integers(0, 256, size, dtype=np.uint8)
    weight = kr.asarray(data).copy()
    kr.make_graph(lambda x: x + weight)(weight.copy()).save(tmp_path / "g.krg")
    saved = (tmp_path / "g.krg").read_bytes()
    start = 36 + int.from_bytes(saved[16:24], "little")
    assert int.from_bytes(saved[-4:], "little") == crc32c(saved[start:-4])
