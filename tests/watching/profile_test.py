"""kr.profile records what ran, on the right track, and changes none of it."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail as kr


def ones(*shape, device):
    return kr.ones(shape, dtype=kr.float32).to(device)


def calls(profile):
    return {(row.kind, row.name, str(row.device)): row.calls for row in profile.rows}


@pytest.fixture
def tracks(tmp_path):
    """Saves a profile, checks that its slices nest, and gives them by process and thread.

    Their times are in nanoseconds, truncated as some releases of Perfetto do it.
    """

    def read(profile):
        profile.save(tmp_path / "trace.json")
        text = (tmp_path / "trace.json").read_bytes().decode()
        events = json.loads(text)["traceEvents"]
        names = {
            (e["name"], e["pid" if e["name"] == "process_name" else "tid"]): e["args"]["name"]
            for e in events
            if e["ph"] == "M"
        }
        found = {}
        for e in events:
            if e["ph"] == "X":
                for time in ("ts", "dur"):
                    assert int(e[time] * 1000) == round(e[time] * 1000)
                    e[time] = int(e[time] * 1000)
                track = names["process_name", e["pid"]], names["thread_name", e["tid"]]
                found.setdefault(track, []).append(e)
        for slices in found.values():
            ends = []
            for e in sorted(slices, key=lambda e: (e["ts"], -e["dur"])):
                ends = [end for end in ends if end > e["ts"]]
                assert e["ts"] >= 0 and e["dur"] >= 0
                assert all(e["ts"] + e["dur"] <= end for end in ends)
                ends.append(e["ts"] + e["dur"])
        return found

    return read


def test_each_kind_of_work_is_counted():
    x = ones(64, 64, device="cpu")
    graph = kr.make_graph(lambda x: kr.exp(x) * x)(x)
    kr.tanh(x)  # Its dispatch table is built before the profile begins.
    with kr.profile() as p:
        y = kr.tanh(graph(x)).to("mtia")
        kr.fft.rfft(y @ y @ y)
        y.to("mtia:1")
        kr.synchronize("mtia")
    kr.tanh(x)
    assert calls(p) == {
        ("part", "fused(exp, multiply)", "cpu"): 1,
        ("kernel", "tanh", "cpu"): 1,
        ("copy", "cpu to mtia:0", "mtia:0"): 2,
        ("kernel", "matmul", "mtia:0"): 2,
        ("fallback", "rfft", "mtia:0"): 1,
        ("copy", "mtia:0 to cpu", "mtia:0"): 1,
        ("kernel", "rfft", "cpu"): 1,
        ("copy", "mtia:0 to mtia:1", "mtia:1"): 1,
        ("wait", "synchronize device", "mtia:0"): 1,
    }
    assert {row.name: row.nbytes for row in p.rows}["cpu to mtia:0"] == 64 * 64 * 4 + 64 * 33 * 8
    header, *lines = str(p).split("\n")
    assert header.split() == ["KIND", "DEVICE", "CALLS", "TOTAL", "MEAN", "BYTES", "NAME"]
    for line, row in zip(lines, p.rows, strict=True):
        assert line.split()[:3] == [row.kind, str(row.device), str(row.calls)]
        assert line[header.index("NAME") :] == row.name
    assert [row.seconds for row in p.rows] == sorted((r.seconds for r in p.rows), reverse=True)


def test_each_stream_has_a_track_on_the_devices_clock(tracks):
    x, side = ones(256, 256, device="mtia"), kr.Stream("mtia")
    kr.synchronize("mtia")
    with kr.profile() as p:
        y = x @ x @ x
        side.wait_stream(kr.current_stream("mtia"))
        with side:
            kr.exp(y)
    found = tracks(p)
    products, (wait, exp) = found.pop(("mtia:0", "stream 0")), found.pop(("mtia:0", "stream 1"))
    assert [(e["cat"], e["name"]) for e in (*products, wait, exp)] == [
        *[("kernel", "matmul")] * 2,
        ("wait", "wait for event"),
        ("kernel", "exp"),
    ]
    assert exp["args"] == {"device": "mtia:0", "clock": "device", "operands": "float32[256, 256]"}
    assert exp["ts"] >= products[1]["ts"] + products[1]["dur"] - 10
    [((process, _), launches)] = found.items()
    assert process == "host" and [e["cat"] for e in launches] == ["launch"] * 4


def test_it_adds_no_wait_and_compiles_nothing_again():
    x = ones(4, device="greedy")
    graph = kr.make_graph(lambda x: x * 2 + 1)(x)
    graph(x)
    compilations = kr.device_stats("greedy")["compilations"]
    with kr.profile() as p:
        graph(x)
        event = kr.current_stream("greedy").record_event()
    assert not event.query()  # Greedy's events are done only once somebody has waited.
    graph(x)
    assert kr.device_stats("greedy")["compilations"] == compilations
    assert calls(p)["part", "part(multiply, add)", "greedy:0"] == 1
    assert "* The device did not time this work" in str(p)


def test_a_late_error_stays_the_programs():
    x, indices = ones(3, 2, device="mtia"), kr.asarray([7], device="mtia")
    with kr.profile():
        kr.ops.gather(x, indices, 0)
        while not kr.current_stream("mtia").query():
            pass
        kr.exp(x)
        with pytest.raises(IndexError):
            kr.synchronize("mtia")


def test_a_kernel_that_declines_is_left_out():
    x = ones(2, 2, 2, device="sloppy")
    with kr.profile() as p:
        x @ x
    assert calls(p)["fallback", "matmul", "sloppy:0"] == 1
    assert ("kernel", "matmul", "sloppy:0") not in calls(p)


def test_names_stay_text(tracks):
    x = ones(4, device="sloppy")
    graph = kr.make_graph(kr.subtract)(x, x + 1)
    y = x + 1
    with kr.profile() as p:
        graph(x, y)
    [[part]] = tracks(p).values()
    assert part["name"] == 'swap "\\\n\x1b[2J\ufffdé(subtract)'
    assert str(p).split("\n")[1].endswith(r'swap "\\x0a\x1b[2J\xffé(subtract)')


def test_threads_that_share_a_stream_lose_no_event(tracks):
    x = ones(300, 300, device="mtia")
    with kr.profile() as p, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: [kr.tanh(x).shape for _ in range(20)], range(3)))
    counts = Counter(e["cat"] for slices in tracks(p).values() for e in slices)
    assert counts == {"kernel": 60, "launch": 60}


def test_a_viewer_that_truncates_loses_no_nanosecond(tracks):
    x = ones(1, device="cpu")
    with kr.profile() as p:
        for _ in range(3000):  # About one time in a hundred is at risk.
            kr.exp(x)
    [slices] = tracks(p).values()
    assert sum(e["dur"] for e in slices) == round(p.rows[0].seconds * 1e9)


def test_the_work_of_verify_is_left_out():
    x = ones(4, device="mtia")
    with kr.profile() as outer, kr.verify("mtia") as verification, kr.profile() as inner:
        kr.exp(x)
    assert verification.kernels == 1
    assert calls(outer) == calls(inner) == {("kernel", "exp", "mtia:0"): 1}


def test_misuse_is_explained(tmp_path, tracks):
    p = kr.profile()
    with pytest.raises(RuntimeError, match="nothing was recorded"):
        str(p)
    with p:
        pass
    assert p.rows == [] and tracks(p) == {}
    with pytest.raises(RuntimeError, match="records one block"), p:
        pass
    with pytest.raises(FileNotFoundError, match=r"missing/trace\.json"):
        p.save(tmp_path / "missing/trace.json")
