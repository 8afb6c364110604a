"""`keyrail new-device`, and the device that it writes. The conformance kit runs every operator."""

import json
import os
import pickle

import numpy as np
import pytest
from examples.tests import tiny_gpt2 as tiny
from shell import output_of

import keyrail as kr
from keyrail import cli

COMPILE = 'cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" DIR/acme.c -o DIR/acme.so'
STRICT = "-pedantic -Wall -Wextra -Werror"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a user")
    assert COMPILE in output_of(f"keyrail new-device acme DIR; {COMPILE}", folder)
    return folder


@pytest.fixture(scope="module")
def acme(folder):
    kr.load_plugin(folder / "DIR/acme.so")
    return "acme"


def test_a_short_file_is_a_device(folder):
    assert len((folder / "DIR/acme.c").read_text().splitlines()) <= 150
    assert 'srcs = ["acme.c"]' in (folder / "DIR/BUILD.bazel").read_text()
    program = "import keyrail as kr; print(kr.ones(3, device='acme').is_acme)"
    assert output_of(f'KEYRAIL_PLUGIN_PATH=DIR python -c "{program}"', folder) == "True\n"


def test_its_kernel_runs_and_the_rest_is_counted(acme):
    x = kr.asarray([1, 2, 3], kr.float32, device=acme)
    kr.fallback_counts(acme, reset=True)
    with kr.no_fallback():
        x[1:] += x[:2]
        assert (x + x).tolist() == [2, 6, 10]
    assert kr.sort(-x).tolist() == [-5, -3, -1]
    assert {"negative", "sort"} <= kr.fallback_counts(acme).keys()
    assert pickle.loads(pickle.dumps(x)).is_acme


def test_gpt2(acme):
    weights, prompt = tiny.random_weights(), [5, 200, 17, 90]
    model = tiny.model(acme)
    assert model.token_embedding.is_acme
    assert list(model.generate(prompt, 16)) == tiny.reference_generate(weights, prompt, 16)


def step(x, cache):
    cache[1:, ::2] += kr.nn.softmax(x @ x.T)[0, :2]
    return cache.T.sum(axis=1)


def inputs(device):
    x = np.random.default_rng(0).standard_normal((2, 3), np.float32)
    return kr.asarray(x, device=device), kr.ones((3, 4), dtype=kr.float32, device=device)


@pytest.mark.parametrize("remove", [None, "mutations", "mutations_and_views"])
@pytest.mark.parametrize("tracing", [None, "fake", "real", "symbolic"])
def test_every_mode(acme, remove, tracing):
    function = kr.functionalize(step, remove=remove) if remove else step
    if tracing:
        function = kr.make_graph(function, mode=tracing)(*inputs(acme))
    ours, theirs = inputs(acme), inputs("cpu")
    result = function(*ours)
    assert result.is_acme
    np.testing.assert_allclose(result.numpy(), step(*theirs).numpy(), rtol=1e-6)
    np.testing.assert_allclose(ours[1].numpy(), theirs[1].numpy(), rtol=1e-6)


def test_fake_mode_leaves_the_device_alone(acme):
    x, cache = inputs(acme)
    before = kr.memory_stats(acme)["allocations"]
    with kr.fake_mode():
        result = step(x, cache)
    assert (result.is_fake, result.is_acme, result.shape) == (True, True, (4,))
    assert kr.memory_stats(acme)["allocations"] == before


def test_twenty_devices_copy_to_each_other(tmp_path):
    names = [f"chip{number}" for number in range(20)]
    for name in names:
        assert cli.run(["new-device", name, str(tmp_path)]) == 0
    program = f"""
import keyrail as kr
for place, name in enumerate(names := {names}):
    x = kr.asarray([[place, 1], [2, 3]], kr.float32, device=name)
    for other in names:
        y = (x + x).T.to(other)
        assert [kind for kind in names if getattr(y, 'is_' + kind)] == [other]
        assert y.tolist() == [[2 * place, 4], [2, 6]]
print(sum(device.type in names for device in kr.devices()))
"""
    script = f"""
include=$(keyrail include-dir)
for c in *.c; do cc -std=c11 -shared -fPIC -I"$include" "$c" -o "${{c%.c}}.so"; done
KEYRAIL_PLUGIN_PATH=$PWD python -c "{program}"
"""
    assert output_of(script, tmp_path) == "20\n"


@pytest.mark.parametrize(
    "name", ["", "Acme", "2nd", "a-b", "../acme", "acme:0", "acme\n", "é", "fake", "cpu", "proxy"]
)
def test_a_bad_name_writes_nothing(tmp_path, capsys, name):
    assert cli.run(["new-device", name, str(tmp_path / "new")]) == 1
    assert f"{name!r} cannot name a device" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path, capsys):
    for name in ["acme.c", "BUILD.bazel"]:
        (tmp_path / name).write_text("mine")
    (tmp_path / "link.c").symlink_to(tmp_path / "nowhere")
    for name, folder, message in [
        ("acme", tmp_path, "acme.c already exists"),
        ("link", tmp_path, "link.c already exists"),
        ("other", tmp_path / "acme.c", "acme.c is not a folder"),
    ]:
        assert cli.run(["new-device", name, str(folder)]) == 1
        assert message in capsys.readouterr().err

    assert cli.run(["new-device", "other", str(tmp_path)]) == 0
    assert 'srcs = ["other.c"]' in capsys.readouterr().out
    assert [(tmp_path / name).read_text() for name in ["acme.c", "BUILD.bazel"]] == ["mine"] * 2
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize("file", ["pyproject.toml", "setup.py", "setup.cfg"])
def test_a_folder_that_is_a_package_gets_no_half_of_another(tmp_path, capsys, file):
    (tmp_path / file).write_text("mine")
    assert cli.run(["new-device", "acme", str(tmp_path)]) == 0
    assert f"{file} was left as it is" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {file, "acme.c", "BUILD.bazel"}
    assert (tmp_path / file).read_text() == "mine"


def test_a_failure_leaves_nothing(tmp_path, capsys):
    # The path of a.c just fits the system's limit, and that of pyproject.toml does not.
    room = os.pathconf(tmp_path, "PC_PATH_MAX") - len(f"{tmp_path}//a.c") - 1
    folder = tmp_path / (("d" * 99 + "/") * 50)[:room]
    assert cli.run(["new-device", "a", str(folder)]) == 1
    assert "pyproject.toml" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def run_on_a_new_device(kind, commands, folder):
    build = f"keyrail new-device acme DIR --kind {kind} >/dev/null; {COMPILE} {STRICT}"
    return output_of(f"{build}; export KEYRAIL_PLUGIN_PATH=$PWD/DIR; {commands}", folder)


def test_the_async_device_keeps_the_contract_and_has_its_kernels(tmp_path):
    check = "keyrail check acme --quick --json --op add,gather --contract '*'"
    report = json.loads(run_on_a_new_device("async", check, tmp_path))
    assert report["ok"]
    assert [report["operators"][op]["verdict"] for op in ["add", "gather"]] == ["native"] * 2


def test_the_generated_device_runs_operators_with_no_fallback(tmp_path):
    (tmp_path / "program.py").write_text("""
import keyrail as kr
x = kr.asarray([[1, 4], [9, 16]], kr.float32, device="acme")
with kr.no_fallback():
    print((kr.sqrt(x) * x.T).astype(kr.int32).tolist())
""")
    output = run_on_a_new_device("generated", "XDG_CACHE_HOME=$PWD python program.py", tmp_path)
    assert output == "[[1, 18], [12, 64]]\n"
    assert '"//core:codegen"' in (tmp_path / "DIR/BUILD.bazel").read_text()
