"""Keyrail's PEP 517 build backend: Bazel builds the package and auditwheel bundles its libraries.

It needs only the standard library. Everything else comes from the pinned toolchain.
"""

import base64
import hashlib
import io
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
STEM = f"{PROJECT['name']}-{PROJECT['version']}"
DIST_INFO = f"{STEM}.dist-info"
TAG = f"cp311-abi3-linux_{platform.machine()}"
# The newest system libraries that the wheel may need: those of Ubuntu 22.04.
POLICY = f"manylinux_2_35_{platform.machine()}"


def _license_files() -> list[str]:
    patterns = PROJECT["license-files"]
    return sorted(str(path.relative_to(ROOT)) for glob in patterns for path in ROOT.glob(glob))


def _metadata() -> str:
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", PROJECT["name"]),
        ("Version", PROJECT["version"]),
        ("Summary", PROJECT["description"]),
        ("Requires-Python", PROJECT["requires-python"]),
        ("License-Expression", PROJECT["license"]),
        *(("License-File", path) for path in _license_files()),
        *(("Classifier", classifier) for classifier in PROJECT["classifiers"]),
        *(("Requires-Dist", requirement) for requirement in PROJECT["dependencies"]),
        *(("Provides-Extra", extra) for extra in EXTRAS),
        *(
            ("Requires-Dist", f'{requirement}; extra == "{extra}"')
            for extra, requirements in EXTRAS.items()
            for requirement in requirements
        ),
        ("Description-Content-Type", "text/markdown"),
    ]
    readme: str = (ROOT / PROJECT["readme"]).read_text(encoding="utf-8")
    return "".join(f"{name}: {value}\n" for name, value in fields) + "\n" + readme


def _entry_points() -> str:
    groups = {"console_scripts": PROJECT["scripts"], **PROJECT.get("entry-points", {})}
    return "\n".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in groups.items()
    )


def _write_dist_info(site: Path) -> None:
    files = {
        "METADATA": _metadata(),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: keyrail\nRoot-Is-Purelib: false\nTag: {TAG}\n",
        "entry_points.txt": _entry_points(),
    }
    for name in _license_files():
        files[f"licenses/{name}"] = (ROOT / name).read_text(encoding="utf-8")
    for name, text in files.items():
        path = site / DIST_INFO / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _build_package(scratch: Path, site: Path) -> None:
    """Builds the package into `site`, leaving no server or output behind but the shared cache."""
    output = scratch / "bazel"
    bazel = [str(ROOT / "tools/bazel"), "--batch", f"--output_base={output}"]
    build = ["build", "--experimental_convenience_symlinks=ignore", "//python_bridge:keyrail"]
    subprocess.run([*bazel, *build], cwd=ROOT, check=True)
    [staged] = output.glob("execroot/keyrail/bazel-out/*/bin/python_bridge/keyrail.site")
    shutil.copytree(staged, site, copy_function=shutil.copyfile)  # Bazel's files are read-only.
    for program in site.glob("keyrail/bin/*"):
        program.chmod(0o755)


def _detach_from_toolchain(site: Path, env: dict[str, str]) -> None:
    to_core = {site / "keyrail": "$ORIGIN/lib", site / "keyrail/bin": "$ORIGIN/../lib"}
    for binary in [*site.rglob("*.so"), *site.glob("keyrail/bin/*")]:
        subprocess.run(["strip", "--strip-unneeded", binary], env=env, check=True)
        # Unlike --remove-rpath, this overwrites the toolchain's path in the string table.
        rpath = to_core.get(binary.parent, "$ORIGIN")
        subprocess.run(["patchelf", "--set-rpath", rpath, binary], env=env, check=True)


def _pack(site: Path, wheel: Path) -> None:
    record = f"{DIST_INFO}/RECORD"
    rows = []
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in sorted(path for path in site.rglob("*") if path.is_file()):
            name, content = str(path.relative_to(site)), path.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            rows.append(f"{name},sha256={digest.decode()},{len(content)}\n")
            archive.write(path, name)
        archive.writestr(record, "".join(rows) + f"{record},,\n")


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    _write_dist_info(Path(metadata_directory))
    return DIST_INFO


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    setup = [str(ROOT / "tools/environment"), "toolchain"]
    toolchain = Path(subprocess.check_output(setup, text=True).strip())
    [binutils] = toolchain.glob("*-linux-gnu/bin")
    env = {**os.environ, "PATH": f"{toolchain / 'bin'}:{binutils}:{os.environ['PATH']}"}

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        site, unbundled = scratch / "site", scratch / f"{STEM}-{TAG}.whl"
        _build_package(scratch, site)
        _detach_from_toolchain(site, env)
        _write_dist_info(site)
        _pack(site, unbundled)

        env["LD_LIBRARY_PATH"] = str(toolchain / "lib")
        repair = ["repair", f"--plat={POLICY}", f"--wheel-dir={scratch / 'out'}", str(unbundled)]
        subprocess.run(["python", "-I", "-m", "auditwheel", *repair], env=env, check=True)
        [wheel] = (scratch / "out").iterdir()
        Path(wheel_directory).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(wheel, Path(wheel_directory) / wheel.name)
        return wheel.name


def _source_files() -> list[str]:
    """Lists what git does not ignore. A scratch repository lets that work outside a checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["git", "init", "--quiet", "--bare", scratch], check=True)
        git = ["git", f"--git-dir={scratch}", f"--work-tree={ROOT}"]
        listing = [*git, "ls-files", "-z", "--others", "--exclude-standard", "--exclude=/PKG-INFO"]
        return subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    sources = _source_files()
    sdist = Path(sdist_directory) / f"{STEM}.tar.gz"
    sdist.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(sdist, "w:gz") as archive:
        for name in sources:
            archive.add(ROOT / name, f"{STEM}/{name}")
        metadata = _metadata().encode()
        entry = tarfile.TarInfo(f"{STEM}/PKG-INFO")
        entry.size = len(metadata)
        archive.addfile(entry, io.BytesIO(metadata))
    return sdist.name
