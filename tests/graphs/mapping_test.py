"""A large file's weights are mapped, and nothing that happens to the file changes the graph."""

import fcntl
import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import keyrail as kr

WIDTH = 1024
WEIGHT_BYTES = WIDTH * WIDTH * 4
X = kr.ones((8, WIDTH), dtype=kr.float32)


def weights(seed):
    """Small integers, so that every order of summing gives the same result."""
    values = np.random.default_rng(seed).integers(-3, 4, (3, WIDTH, WIDTH))
    return [kr.asarray(each, dtype=kr.float32) for each in values]


def model(seed=0):
    layers, bias = weights(seed), kr.full(WIDTH, 0.5 + seed, dtype=kr.float32)
    return kr.make_graph(lambda x: sum(kr.nn.linear(x, w) for w in layers) + bias)(X)


@pytest.fixture(scope="module")
def right():
    return model()(X).tolist()


@pytest.fixture
def path(tmp_path):
    model().save(tmp_path / "model.krg")
    return tmp_path / "model.krg"


def mapped_bytes(path, field="Size"):
    gc.collect()
    total, is_ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first = line.split()[0]
        if not first.endswith(":"):
            is_ours = str(path) in line
        elif is_ours and first == f"{field}:":
            total += int(line.split()[1]) * 1024
    return total


def load_mapped(path):
    graph = kr.load_graph(path)
    if mapped_bytes(path) == 0 and not can_lease(path):
        pytest.skip("this file system has no leases")
    assert mapped_bytes(path) >= 2 * WEIGHT_BYTES
    return graph


def can_lease(path):
    with open(path, "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            return False
    return True


def large_constants(graph):
    return [x for x in map(graph.constant, graph.constants) if x.nbytes == WEIGHT_BYTES]


def test_loading_reads_no_weight_and_running_copies_none(path, right):
    before = kr.memory_stats("cpu")["allocated_bytes"]
    graph = load_mapped(path)
    assert mapped_bytes(path, "Rss") == 0
    assert graph(X).tolist() == right
    assert mapped_bytes(path, "Rss") >= 3 * WEIGHT_BYTES
    assert mapped_bytes(path, "Anonymous") == 0
    assert kr.memory_stats("cpu")["allocated_bytes"] - before < WEIGHT_BYTES


@pytest.mark.parametrize("has_run", [False, True])
def test_a_graph_takes_its_mapping_and_its_descriptor_with_it(path, has_run):
    descriptors = len(os.listdir("/proc/self/fd"))
    graph = load_mapped(path)
    if has_run:
        graph(X)
    del graph
    assert mapped_bytes(path) == 0
    assert len(os.listdir("/proc/self/fd")) == descriptors
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # A lease would refuse this.


def other_file(path):
    model(seed=1).save(path.with_name("other.krg"))
    return path.with_name("other.krg")


def overwrite_in_place(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


def write_through_a_link(path):
    os.link(path, path.with_name("link"))
    path.with_name("link").write_bytes(b"")


CHANGES = {
    "save": lambda path: model(seed=1).save(path),
    "rename": lambda path: other_file(path).replace(path),
    "delete": os.unlink,
    "truncate": lambda path: os.truncate(path, 100),
    "overwrite": overwrite_in_place,
    "link": write_through_a_link,
    "cp": lambda path: subprocess.run(["cp", other_file(path), path], check=True),
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_the_file_may_change(path, right, change, has_run):
    graphs = [load_mapped(path), kr.load_graph(path, device="cpu")]
    if has_run:
        graphs += [graphs[0].optimize(), kr.make_graph(graphs[0])(X)]
        assert [graph(X).tolist() for graph in graphs] == [right] * 4
    CHANGES[change](path)
    assert [graph(X).tolist() for graph in graphs] == [right] * len(graphs)


def test_a_graph_is_saved_over_its_own_file(path, right):
    graph, saved = load_mapped(path), path.read_bytes()
    graph.save(path)
    assert path.read_bytes() == saved
    assert graph(X).tolist() == kr.load_graph(path)(X).tolist() == right


def test_the_file_is_overwritten_while_threads_run_the_graph(path, right):
    graph, results = load_mapped(path), []
    has_begun, has_changed = threading.Barrier(3), threading.Event()

    def run():
        has_begun.wait()
        for _ in iter(has_changed.is_set, True):
            results.append(graph(X).tolist() == right)
        results.append(graph(X).tolist() == right)

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    has_begun.wait()
    path.write_bytes(b"")
    has_changed.set()
    for thread in threads:
        thread.join()
    assert len(results) >= 2 and all(results)


def test_a_forked_child_needs_neither_the_file_nor_its_parent(path, right, tmp_path):
    graph, other = load_mapped(path), shutil.copy(path, tmp_path / "copy.krg")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        status = 1
        try:
            own = load_mapped(other)
            os.truncate(path, 0)
            os.truncate(other, 0)
            status = 0 if graph(X).tolist() == own(X).tolist() == right else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert graph(X).tolist() == right


def test_a_writer_waits_for_a_process_that_is_stopped(path, right):
    load_mapped(path)
    program = (
        "import sys, keyrail as kr; graph = kr.load_graph(sys.argv[1]); print(flush=True); input();"
        f"print(graph(kr.ones({X.shape}, dtype=kr.float32)).tolist())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as reader:
        reader.stdout.readline()
        reader.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(reader.pid, os.WUNTRACED)
            with pytest.raises(BlockingIOError):
                os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        finally:
            reader.send_signal(signal.SIGCONT)
        os.truncate(path, 0)
        assert reader.communicate("\n")[0].strip() == str(right)


def run_elsewhere(program, path):
    """For a program that changes its process. Gives what it prints."""
    load_mapped(path)
    prelude = (
        "import os, resource, sys, keyrail as kr; path = sys.argv[1]\n"
        f"x = kr.ones({X.shape}, dtype=kr.float32)\n"
    )
    command = [sys.executable, "-c", prelude + program, path]
    return subprocess.check_output(command, text=True).strip()


def test_many_graphs_leave_the_program_its_descriptors(path, right):
    program = """
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
graphs = [kr.load_graph(path) for _ in range(20)]
files = [open(path) for _ in range(12)]
print(graphs[-1](x).tolist())
"""
    assert run_elsewhere(program, path) == str(right)


def test_a_process_may_give_up_its_privileges(path, right):
    program = """
graph = kr.load_graph(path)
graph(x)
os.unlink(path)
try:
    os.setuid(65534)
except OSError:
    sys.exit()
if os.fork() == 0:
    os._exit(0)
os.wait()
print(graph(x).tolist())
"""
    if not (printed := run_elsewhere(program, path)):
        pytest.skip("this process cannot become another user")
    assert printed == str(right)


def test_a_truncation_that_evades_the_lease_is_no_crash(path, right):
    graph = load_mapped(path)
    graph(X)
    os.close(os.open(path, os.O_RDONLY | os.O_TRUNC))
    if mapped_bytes(path) == 0:  # This kernel did break the lease.
        assert graph(X).tolist() == right
        return
    with pytest.raises(OSError, match=r"model\.krg: the graph's constants are lost"):
        graph(X)


def test_a_file_that_no_lease_can_protect_is_read(path, right):
    with open(path, "r+b") as file:
        graph = kr.load_graph(path)
        assert mapped_bytes(path) == 0
        file.truncate(0)
    assert graph(X).tolist() == right


def test_another_device_gets_a_copy(path, right):
    graph = kr.load_graph(path, device="mtia")
    assert mapped_bytes(path) == 0
    assert graph(X.to("mtia")).tolist() == right


def test_writes_stay_out_of_the_file_and_outlast_it(path, right):
    saved, graph, other = path.read_bytes(), load_mapped(path), kr.load_graph(path)
    first, second, _ = large_constants(graph)
    first += 1
    np.from_dlpack(second)[:] += 2
    assert path.read_bytes() == saved
    os.truncate(path, 0)
    assert (graph(X) - 3 * WIDTH).tolist() == other(X).tolist() == right


def test_only_the_tensors_that_a_graph_changes_or_returns_are_copied(tmp_path):
    state, returned, weight = weights(0)
    path, sums = tmp_path / "state.krg", state.sum().item()
    graph = kr.make_graph(lambda x: (state.add_(1).sum(), returned[1:], x @ weight), "fake")(X)
    graph.save(path)
    saved, graph = path.read_bytes(), load_mapped(path)
    assert graph(X)[0].item() == sums + WIDTH**2
    assert WEIGHT_BYTES <= mapped_bytes(path) < 2 * WEIGHT_BYTES
    assert path.read_bytes() == saved
    os.truncate(path, 0)
    assert graph(X)[0].item() == sums + 2 * WIDTH**2


def test_a_mapped_weight_can_grow(path):
    weight = large_constants(load_mapped(path))[0]
    weight.resize_((2 * WIDTH, WIDTH))
    assert kr.array_equal(weight[:WIDTH], weights(0)[0])


def test_a_mapped_weight_gets_a_packed_copy_that_follows_edits(path, right):
    graph = load_mapped(path).optimize()
    before = kr.memory_stats("cpu")["allocated_bytes"]
    assert [graph(X).tolist() for _ in range(3)] == [right] * 3
    assert kr.memory_stats("cpu")["allocated_bytes"] - before >= 3 * WEIGHT_BYTES
    large_constants(graph)[0].add_(1)
    assert [(graph(X) - WIDTH).tolist() for _ in range(3)] == [right] * 3


def test_freezing_lets_go_of_the_mapping_and_a_frozen_file_is_read_in_place(path, right):
    frozen = load_mapped(path).optimize(freeze=True)
    assert mapped_bytes(path) == 0
    frozen.save(path)
    before = kr.memory_stats("cpu")["allocated_bytes"]
    graph = load_mapped(path)
    assert [graph(X).tolist() for _ in range(3)] == [right] * 3
    assert kr.memory_stats("cpu")["allocated_bytes"] - before < WEIGHT_BYTES
    assert mapped_bytes(path) >= 3 * WEIGHT_BYTES


USES = {
    "call": lambda graph: graph(X),
    "interpret": lambda graph: graph.interpret(lambda node, args: node.op(*args), X),
    "trace": lambda graph: kr.make_graph(graph)(X),
    "optimize": lambda graph: graph.optimize(freeze=True),
    "parts": lambda graph: graph.parts(X),
    "to": lambda graph: graph.to("mtia"),
    "pickle": pickle.dumps,
    "constants": lambda graph: graph.constants,
    "print": str,
}


def damage(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


# In the first weight, in the last, in the bias that is too small to be mapped, and in the checksum.
@pytest.mark.parametrize("position", [10_000, -10_000, -100, -1])
def test_damage_is_an_error_at_every_use(path, position):
    damage(path, position)
    copy = path.with_name("copy.krg")
    for use in [*USES.values(), lambda graph: graph.save(copy)]:
        graph = load_mapped(path)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"model\.krg: .* fail their checksum"):
                use(graph)
    assert not copy.exists()


def test_damage_is_still_found_after_the_file_has_gone(path):
    damage(path, 10_000)
    graph = load_mapped(path)
    os.truncate(path, 0)
    with pytest.raises(ValueError, match="checksum"):
        graph(X)


def test_truncation_is_found_at_loading(path):
    os.truncate(path, path.stat().st_size - WEIGHT_BYTES)
    with pytest.raises(ValueError, match=r"model\.krg: the graph file is truncated"):
        kr.load_graph(path)
