import ctypes
import os
import subprocess
import sys
from pathlib import Path

import compile_graph
import numpy as np
import pytest

import keyrail as kr


def test_the_pass_leaves_no_power_and_shares_the_square():
    graph, x = compile_graph.compiled_graph(), kr.linspace(-3, 3, 11)
    assert kr.ops.pow not in [node.op for node in graph.nodes]
    assert graph.outputs[1].producer.results[0] in [a for node in graph.nodes for a in node.args]
    for ours, eager in zip(graph(x), compile_graph.gelu_and_square(x), strict=True):
        assert kr.allclose(ours, eager)


def test_the_generated_c_gives_eagers_values(tmp_path):
    (tmp_path / "f.c").write_text(compile_graph.generate_c(compile_graph.compiled_graph(), "f"))
    compiler = Path(sys.prefix) / "bin/gcc"
    subprocess.run(
        [compiler, "-shared", "-fPIC", "f.c", "-o", "f.so", "-lm"], cwd=tmp_path, check=True
    )
    x, outputs = np.linspace(-3, 3, 11), np.zeros((2, 11))
    ctypes.CDLL(str(tmp_path / "f.so")).f(ctypes.c_long(11), *(a.ctypes for a in (x, *outputs)))
    np.testing.assert_allclose(outputs, kr.stack(compile_graph.gelu_and_square(kr.asarray(x))))
    with pytest.raises(ValueError, match=r"no C for flip\(x\)"):
        compile_graph.generate_c(kr.make_graph(lambda x: kr.flip(x))(kr.ones(3)), "f")


def test_c_runs_a_saved_graph_with_no_python(tmp_path):
    def run(*words):
        plugins = Path(kr.__file__).parent / "lib/plugins"
        env = os.environ | {"KEYRAIL_PLUGIN_PATH": str(plugins)}
        command = ["examples/run_graph", tmp_path / "f.krg", *words]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    weights = kr.asarray([1.0, 10.0], dtype=kr.float32, device="mtia")

    def f(x):
        return {"outer": x.to("mtia")[:, None] * weights, "n": x.shape[0], "total": x.sum()}

    kr.make_graph(f, "symbolic")(kr.ones(2)).save(tmp_path / "f.krg")
    assert run("1", "2", "3.5") == (0, "1 10 2 20 3.5 35\n3\n6.5\n")
    assert run("1", "two") == (1, "run_graph: only numbers may follow the file\n")
    assert "the graph assumes" in run()[1]
    rows = kr.ones((4, 2), dtype=kr.float32, device="mtia")
    kr.make_graph(lambda x: x @ weights, "symbolic", dynamic={"x": 0})(rows).save(
        tmp_path / "f.krg"
    )
    assert run("1", "2", "3", "4") == (0, "21 43\n")
    assert "cannot reshape" in run("1", "2", "3")[1]
    kr.make_graph(kr.add)(rows, rows).save(tmp_path / "f.krg")
    assert run("1") == (1, "run_graph: the graph has to take one tensor\n")
    os.truncate(tmp_path / "f.krg", 100)
    assert "truncated" in run("1", "2")[1]
