"""Importing the package, loading plugins, and the command line."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import output_of

import keyrail as kr
from keyrail import _core, cli

TESTING = Path("core/testing").absolute()
TOY = str(TESTING / "toy.so")
REASONS = {
    "not_a_plugin": "does not export keyrail_plugin_init",
    "newer_abi": "needs ABI version",
    "half_way": "its firmware is missing",
}
LIST_OTHERS = """
        import keyrail as kr
        for plugin in kr.plugins():
            if "/lib/plugins/" not in plugin.path:
                print(plugin.name, plugin.error)
"""


def registry():
    return list(kr.ops), kr.ops.add.kernels, kr.devices(), _core.list_keys(), dir(kr.Tensor)


def test_import_is_light_and_needs_no_numpy():
    program = """
        import sys
        import keyrail as kr
        repr(kr.asarray([[1.5, 2]]) @ [1, 2] + kr.asarray(b"a"))
        print(sorted({"numpy", "importlib.metadata", "inspect"} & set(sys.modules)))
    """
    assert output_of(program) == "[]"


def test_every_exported_name_exists():
    for module in (kr, kr.nn):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_built_in_plugins_load():
    assert {"cpu", "ops"} <= {plugin.name for plugin in kr.plugins() if plugin.error is None}


@pytest.mark.parametrize(("name", "reason"), REASONS.items())
def test_a_refused_plugin_leaves_only_its_reason(name, reason):
    path, before = TESTING / f"{name}.so", registry()
    for _ in range(2):
        with pytest.raises(kr.PluginError, match=f"^load_plugin: .*{name}.*{reason}"):
            kr.load_plugin(path)
    [record] = (plugin for plugin in kr.plugins() if plugin.path == str(path))
    assert reason in record.error
    with pytest.raises(kr.DeviceError, match=f"no loaded plugin.*{name}.so was refused.*{reason}"):
        kr.ones(1, device="missing")
    assert registry() == before
    assert (kr.ones(1) + 1).tolist() == [2]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "cannot be read"),
        (b"", "not a shared library"),
        (b"text" * 100, "not a shared library"),
        (Path(TOY).read_bytes()[:5000], "truncated"),
    ],
    ids=["missing", "empty", "text", "truncated"],
)
def test_a_file_that_is_no_library(tmp_path, content, reason):
    path = tmp_path / os.fsdecode(b"odd \xff name.so")
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(kr.PluginError, match=reason):
        kr.load_plugin(path)
    assert kr.plugins()[-1].path == str(path)


def test_bad_paths():
    with pytest.raises(TypeError):
        kr.load_plugin(None)
    with pytest.raises(ValueError, match="null"):
        kr.load_plugin(TOY + "\0")


def test_a_device_appears_when_its_plugin_loads():
    program = """
        import sys
        import keyrail as kr
        toy = kr.Device("toy")
        print(hasattr(kr.ones(1), "is_toy"), toy in kr.devices())
        print(kr.load_plugin(sys.argv[1]) == kr.load_plugin(sys.argv[1]) == kr.plugins()[-1])
        print(kr.ones(1, device=toy).is_toy, toy in kr.devices())
    """
    assert output_of(program, TOY).splitlines() == ["False False", "True", "True True"]


def test_refusals_on_the_plugin_path_do_not_stop_the_import():
    lines = output_of(LIST_OTHERS, KEYRAIL_PLUGIN_PATH=str(TESTING)).splitlines()
    found = dict(line.split(" ", 1) for line in lines)
    assert found["toy"] == "None"
    assert all(reason in found[name] for name, reason in REASONS.items())


def install(site, entry_points, module="", name="vendor-1.0"):
    (site / f"{name}.dist-info").mkdir(parents=True)
    (site / f"{name}.dist-info/entry_points.txt").write_text(entry_points)
    (site / "vendor.py").write_text(module)


def with_sites(*sites):
    return {"PYTHONPATH": os.pathsep.join([*map(str, sites), os.environ["PYTHONPATH"]])}


@pytest.mark.parametrize(
    "module",
    [
        f"path = {TOY!r}",
        f"import pathlib\ndef path(): return pathlib.Path({TOY!r})",
        f"import keyrail\nkeyrail.ones(1).sum()\npath = {TOY!r}",
    ],
    ids=["string", "function", "imports keyrail"],
)
def test_an_entry_point(tmp_path, module):
    text = "[console_scripts]\na = nonesuch:a\n\n[keyrail.plugins]\n# b = c\ntoy = vendor:path\n"
    install(tmp_path, text + "\n[other]\nd = nonesuch:d\n", module)
    assert output_of(LIST_OTHERS, **with_sites(tmp_path)) == "toy None"


@pytest.mark.parametrize("first", ["keyrail", "package"])
def test_an_entry_point_that_names_a_file(tmp_path, first):
    install(tmp_path, "[keyrail.plugins]\ntoy = package:toy.so")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import keyrail\nprint('imported')")
    shutil.copy(TOY, tmp_path / "package")
    output = output_of(f"        import {first}{LIST_OTHERS}", **with_sites(tmp_path))
    assert output.splitlines() == ["imported"] * (first == "package") + ["toy None"]


def test_broken_entry_points_are_recorded(tmp_path):
    text = "[keyrail.plugins]\na = nonesuch:path\nb = vendor:number\nc = vendor:newer\n"
    install(tmp_path, text, f"number = 3\nnewer = {str(TESTING / 'newer_abi.so')!r}")
    newer, a, b = output_of(LIST_OTHERS, **with_sites(tmp_path)).splitlines()
    assert newer.startswith("newer_abi it needs ABI")
    assert a.startswith("a ModuleNotFoundError")
    assert b.startswith("b TypeError")


def test_a_shadowed_distribution_does_not_count(tmp_path):
    install(tmp_path / "first", "", name="vendor-2.0")
    install(tmp_path / "second", "[keyrail.plugins]\ntoy = vendor:path")
    assert output_of(LIST_OTHERS, **with_sites(tmp_path / "first", tmp_path / "second")) == ""


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "keyrail", *arguments], capture_output=True, text=True, **options
    )


def test_the_working_directory_is_never_searched(tmp_path, monkeypatch):
    install(tmp_path, "[keyrail.plugins]\ntoy = vendor:path", f"path = {TOY!r}")
    shutil.copy(TOY, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert output_of(LIST_OTHERS) == ""
    assert "toy" not in command("plugins", check=True).stdout


def test_the_plugins_command():
    output = command("plugins", env=os.environ | {"KEYRAIL_PLUGIN_PATH": str(TESTING)}).stdout
    states = {tuple(line.split()[:2]) for line in output.splitlines()}
    assert {("cpu", "loaded"), ("toy", "loaded"), ("half_way", "refused")} <= states
    assert "half_way.so was refused: its firmware is missing" in output
    assert "mtia:0, mtia:1, toy:0, toy:1" in output


def test_the_ops_command(capsys):
    def rows(*arguments):
        assert cli.run(["ops", *arguments]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]]

    assert rows("subtrac") == [
        "ops cpu, cuda, mtia, opencl subtract(Operand x1, Operand x2) -> Tensor"
    ]
    assert len(rows("subtract", "--all")) == 3
    assert len(rows("--all")) == len(list(kr.ops)) > len(rows()) > 50
    assert cli.run(["ops", "nonesuch"]) == 1
    assert "nonesuch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        (
            "gather",
            ["NumPy's `take(x, indices, axis)`", "Kind: primitive", "Kernels: cpu, cuda, mtia"],
            ["Derived forms"],
        ),
        ("gather", ["in their names: PLUGIN", "strided_gather("], []),
        ("abs", ["Derived forms: abs_, abs.out", "In Python: kr.abs, kr.absolute, x.abs"], []),
        ("copy", ["Kind: generic"], ["Derived forms"]),
        ("det", ["In Python: kr.linalg.det"], []),
        ("count_nonzero", ["Kind: decomposed"], ["in their names"]),
        ("reshape", ["Kind: composite", "Kernels: none"], ["A kernel must"]),
        ("nonzero", ["A kernel must allocate the results"], []),
        ("flip", ["Kind: view", "Derived forms: flip.pure"], []),
        ("add.out", ["Kind: derived form"], ["Kernels"]),
        ("ops::cost", ["Kind: service"], ["Kernels"]),
    ],
)
def test_the_ops_command_explains_an_operator(capsys, name, present, absent):
    assert cli.run(["ops", name]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert output.startswith(kr.ops[name].schema)
    assert [text for text in present + absent if text in output] == present


def test_the_ops_command_shows_one_devices_coverage():
    environment = os.environ | {"KEYRAIL_PLUGIN_PATH": TOY}
    output = command("ops", "--device", "toy:1", env=environment, check=True).stdout
    rows = [
        line.partition("(")[0].rsplit(maxsplit=1) for line in output.splitlines() if "(" in line
    ]
    routes = {name: route for route, name in rows}
    some = [routes[name] for name in ("add", "exp", "softmax", "transpose", "item")]
    assert some == ["native", "fallback", "decomposed", "needs no kernel", "needs no kernel"]
    assert "native: 2" in output
    missing = command("ops", "--device", "nonesuch")
    assert missing.returncode == 1
    assert "no loaded plugin provides the device 'nonesuch'" in missing.stderr


def test_the_include_dir_command():
    folder = Path(command("include-dir").stdout.strip())
    assert (folder / "keyrail/keyrail.h").is_file()
    assert (folder / "dlpack/dlpack.h").is_file()


def test_a_bad_command_shows_the_usage():
    for result in (command(), command("nonesuch")):
        assert (result.returncode, result.stderr.split()[:2]) == (2, ["usage:", "keyrail"])
