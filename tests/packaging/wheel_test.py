"""Installs Keyrail as a user would, then uses it with the source gone. Run `.ci/run wheel`.

The source goes through the sdist and a git repository, so one build tries both.
"""

import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import elf
import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = Path(sys.prefix)
STRICT = ["-Wall", "-Wextra", "-Werror"]


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def other_python():
    """Prefers the system's Python, since conda's brings its own libstdc++ along."""
    system = Path("/usr/bin/python3")
    if system.exists() and "True" in run(
        system, "-c", "import sys; print(sys.version_info >= (3, 11))"
    ):
        return system
    return Path(run(ROOT / "tools/environment", "old_numpy").strip(), "bin/python")


def repository_from_sdist(scratch):
    build = "import backend, sys; print(backend.build_sdist(sys.argv[1]))"
    sdist = run(sys.executable, "-B", "-c", build, scratch, cwd=ROOT / "tools/wheel").strip()
    with tarfile.open(scratch / sdist) as archive:
        archive.extractall(scratch, filter="data")
    source = scratch / sdist.removesuffix(".tar.gz")
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message=The sdist")
    return source


class Installation:
    def __init__(self, venv):
        self.venv = venv
        [self.package] = venv.glob("lib/python*/site-packages/keyrail")
        [self.dist_info] = self.package.parent.glob("keyrail-*.dist-info")
        self.bundled = list(self.package.with_name("keyrail.libs").iterdir())

    def run(self, program, *arguments, **env):
        return run(self.venv / "bin" / program, *arguments, cwd=self.venv, env=env)

    def evaluate(self, expression, **env):
        program = f"import json, keyrail as kr; print(json.dumps({expression}))"
        return json.loads(self.run("python", "-c", program, **env))

    def include_dir(self):
        return Path(self.run("keyrail", "include-dir").strip())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    venv = tmp_path_factory.mktemp("a venv")
    run(other_python(), "-m", "venv", "--without-pip", venv)
    with tempfile.TemporaryDirectory() as scratch:
        source = repository_from_sdist(Path(scratch))
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
        run(*pip, "install", "--no-index", "--no-cache-dir", f"git+{source.as_uri()}")
    return Installation(venv)


def test_is_one_abi3_wheel_with_no_dependencies(installed):
    assert "Tag: cp311-abi3-manylinux_" in (installed.dist_info / "WHEEL").read_text()
    assert set(installed.package.parent.glob("*.dist-info")) == {installed.dist_info}
    assert (installed.package / "py.typed").exists()
    assert (installed.package / "_core.pyi").exists()
    assert "def add(" in (installed.package / "_operators.pyi").read_text()


def test_computes(installed):
    # The product is large enough to go to the BLAS, and exp goes to the vector math.
    product = "kr.ones((300, 200), dtype=kr.float32) @ kr.ones((200, 100), dtype=kr.float32)"
    assert installed.evaluate(f"kr.sum({product}).item()") == 300 * 200 * 100
    assert installed.evaluate("kr.exp(kr.zeros(64)).tolist()") == [1.0] * 64


def test_traces(installed):
    graph = "kr.make_graph(kr.functionalize(lambda x: x.copy().add_(1)))(kr.zeros(2))"
    assert installed.evaluate(f"{graph}(kr.ones(2)).tolist()") == [2.0, 2.0]


def test_loads_every_plugin(installed):
    folders = {build.parent.name for build in ROOT.glob("plugins/*/BUILD.bazel")}
    folders.remove("graph")  # It is a part of the proxy plugin.
    assert installed.evaluate("{p.name: p.error for p in kr.plugins()}") == dict.fromkeys(folders)
    listing = installed.run("keyrail", "plugins")
    assert all(name in listing for name in folders)


def test_needs_nothing_from_the_toolchain(installed):
    maps = installed.evaluate("[kr.ones(1).tolist(), open('/proc/self/maps').read()]")[1]
    assert "libkeyrail.so" in maps
    assert str(TOOLCHAIN) not in maps
    for library in [*installed.package.rglob("*.so"), *installed.bundled]:
        assert all(folder.startswith("$ORIGIN") for folder in elf.search_path(library)), library
        assert os.fsencode(TOOLCHAIN / "lib") + b"\0" not in library.read_bytes(), library


def test_has_a_notice_for_each_bundled_library(installed):
    licenses = installed.dist_info / "licenses"
    notice = (licenses / "NOTICE").read_text()
    for library in installed.bundled:
        project = library.name.split("-")[0].split("_")[0]
        assert f"({project})" in notice, f"NOTICE does not cover {library.name}"
    for text in ROOT.glob("third_party/licenses/*"):
        assert (licenses / text.relative_to(ROOT)).read_bytes() == text.read_bytes()


@pytest.fixture(scope="module")
def acme(installed, tmp_path_factory):
    """A folder with the compiled device that `keyrail new-device` writes."""
    folder = tmp_path_factory.mktemp("acme")
    installed.run("keyrail", "new-device", "acme", folder)
    compiler = [TOOLCHAIN / "bin/cc", "-std=c11", "-pedantic", *STRICT, "-shared", "-fPIC"]
    run(*compiler, "-I", installed.include_dir(), folder / "acme.c", "-o", folder / "acme.so")
    return folder


def test_runs_a_device_compiled_against_its_headers(installed, acme):
    result = "[(y := kr.ones(3, device='acme') + 1).is_acme, y.tolist()]"
    assert installed.evaluate(result, KEYRAIL_PLUGIN_PATH=acme) == [True, [2.0, 2.0, 2.0]]


def test_the_kit_finds_every_operator_working_there(installed, acme):
    report = json.loads(
        installed.run("keyrail", "check", "acme", "--json", KEYRAIL_PLUGIN_PATH=acme)
    )
    assert report["ok"]
    assert report["operators"]["add"]["verdict"] == "native"
    assert report["totals"]["skipped"]["calls"] == report["totals"]["no samples"]["operators"] == 0


def test_a_c_program_runs_a_saved_graph(installed, tmp_path):
    file, program = tmp_path / "square.krg", tmp_path / "run_graph"
    installed.evaluate(f"kr.make_graph(kr.square)(kr.ones(2)).save({str(file)!r})")
    lib = installed.run("keyrail", "lib-dir").strip()
    # This compiler has a system root of its own, so it is told to leave the core's needs alone.
    link = [f"-L{lib}", f"-Wl,-rpath,{lib},--allow-shlib-undefined", "-lkeyrail", "-o", program]
    run(TOOLCHAIN / "bin/cc", "-I", installed.include_dir(), ROOT / "examples/run_graph.c", *link)
    assert run(program, file, "3", "4", env={}) == "9 16\n"


def test_a_new_device_is_a_package_that_pip_builds_and_installs(installed, tmp_path):
    installed.run("keyrail", "new-device", "acme", tmp_path / "devices", "--kind", "async")
    # Python 3.11 comes with a wheel of setuptools, so the isolated build needs no index.
    old_python = Path(run(ROOT / "tools/environment", "old_numpy").strip())
    [bundled] = old_python.glob("lib/python3.11/ensurepip/_bundled")
    path = f"{installed.venv / 'bin'}:{TOOLCHAIN / 'bin'}:{os.environ['PATH']}"
    build = ["wheel", "--no-index", "--find-links", bundled, "--no-deps", "./devices"]
    run(sys.executable, "-m", "pip", *build, cwd=tmp_path, env=os.environ | {"PATH": path})
    shutil.rmtree(tmp_path / "devices")
    [wheel] = tmp_path.glob("*.whl")
    assert wheel.name == f"acme_keyrail-0.1.0-py3-none-linux_{platform.machine()}.whl"

    # A fresh environment, with another Python than the one that built the wheel.
    venv = tmp_path / "venv"
    run(other_python(), "-m", "venv", "--without-pip", venv)
    [site] = venv.glob("lib/python*/site-packages")
    (site / "keyrail.pth").write_text(str(installed.package.parent))
    python = venv / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    report = run(python, "-m", "keyrail", "check", "acme", "--op=add", "--quick", "--json", env={})
    assert json.loads(report)["operators"]["add"]["verdict"] == "native"


def test_a_new_folder_of_the_repository_is_built_and_checked(installed, tmp_path):
    source = repository_from_sdist(tmp_path)
    installed.run("keyrail", "new-device", "acme", source / "plugins/acme")
    bazel = [source / "tools/bazel", "--batch", f"--output_base={tmp_path / 'out'}"]
    tests = run(
        *bazel, "test", "//plugins/acme/...", "--test_arg=--op=add", "--test_output=all", cwd=source
    )
    assert "acme:0, in" in tests
    shipped = run(*bazel, "query", "deps(//plugins:builtin, 1)", cwd=source)
    assert "//plugins/acme" in shipped


def test_the_gpu_bundle_runs_on_a_bare_python(installed, tmp_path):
    pack = runpy.run_path(ROOT / "plugins/cuda/bundle/pack.py")["pack"]
    pack(ROOT, installed.package.parent, tmp_path / "bundle.tar.gz")
    run("tar", "xf", "bundle.tar.gz", cwd=tmp_path)
    run(ROOT / "tools/bazel", "build", "//plugins/cuda/testing:stand_in.so", cwd=ROOT)
    stand_in = ROOT / "bazel-bin/plugins/cuda/testing/stand_in.so"
    env = {f"KEYRAIL_CUDA_{name}": stand_in for name in ["DRIVER", "NVRTC", "CUBLAS"]}
    env |= {"KEYRAIL_CUDA_CUDNN": "none", "STAND_IN_COMPILER": TOOLCHAIN / "bin/g++"}
    steps = ["--steps", "kit", "--op", "logical_not", "--quick"]
    output = run(other_python(), "-S", "keyrail-gpu", *steps, cwd=tmp_path, env=env)
    assert output.count("nothing is wrong") == 2


def test_has_the_whole_sdk(installed):
    headers = [header.name for header in ROOT.glob("core/sdk/keyrail/sdk/*.h")]
    assert headers
    source = "".join(f'#include "keyrail/sdk/{header}"\n' for header in headers)
    compiler = [TOOLCHAIN / "bin/g++", "-std=c++20", "-fsyntax-only", "-xc++"]
    run(*compiler, "-I", installed.include_dir(), "-", input=source)
