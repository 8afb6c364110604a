"""Packs Keyrail's wheel with the GPU checks, for a host that has no Bazel and no network."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

FOLDER = "keyrail-gpu"
MOST_BYTES = 50_000_000


def pack(root: Path, site: Path, output: Path) -> None:
    """`site` holds the package as it is installed, and `root` is the repository."""
    scripts = root / "plugins/cuda/bundle"
    output.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(output, "w:gz") as archive:
        for path in sorted(site.glob("keyrail*")):
            archive.add(path, f"{FOLDER}/{path.name}")
        for name in ["benchmark.py", "exchange.py", "models.py", "real_gpu.py", "resident.py"]:
            archive.add(scripts / name, f"{FOLDER}/{name}")
        archive.add(scripts / "run.py", f"{FOLDER}/__main__.py")
    if output.stat().st_size > MOST_BYTES:
        sys.exit(f"{output} has {output.stat().st_size} bytes, and should stay under {MOST_BYTES}")


def main() -> None:
    root = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    parser = argparse.ArgumentParser(prog="bundle", description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=root / f"dist/{FOLDER}.tar.gz")
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as scratch:
        build = "import backend, sys; backend.build_wheel(sys.argv[1])"
        subprocess.run(
            [sys.executable, "-B", "-c", build, scratch],
            env=os.environ | {"PYTHONPATH": str(root / "tools/wheel")},
            check=True,
        )
        [wheel] = Path(scratch).glob("*.whl")
        site = Path(scratch, "site")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        for program in site.glob("keyrail/bin/*"):
            program.chmod(0o755)
        pack(root, site, output)
    print(f"On a GPU host: tar xf {output.name} && python3 {FOLDER}")


if __name__ == "__main__":
    main()
