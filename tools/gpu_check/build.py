"""Bundles the GPU check for a machine that has a GPU and PyTorch, but no scaledmm and perhaps no network.

python tools/gpu_check/build.py h100 -o check.zip     # here; needs no GPU
python check.zip                                      # there; takes the options of `scaledmm check-gpu`
"""

import argparse
import importlib.metadata
import lzma
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import scaledmm
from scaledmm import targets
from scaledmm.cli import check_gpu
from scaledmm.cli.main import guarded
from scaledmm.gpu_check import planning
from scaledmm.gpu_check.workers import Compiles

WHEELS = ("dacite", "iree-base-runtime", "ml-dtypes", "numpy")
UNUSED = re.compile(r"_tracy/|/iree-[^/]*$|/tests/")  # IREE's tools and its tracing build are most of its wheel
LARGE = 32 << 20
SECONDS_OF_A_COMPILE = 3600


def add_wheels(root: Path, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "2014")]
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", root, *pinned], check=True)
    (root / "python.txt").write_text(python)
    for wheel in list(root.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(root, [name for name in archive.namelist() if not UNUSED.search(name)])
        wheel.unlink()


def add_checks(root: Path, arguments: argparse.Namespace) -> bool:
    """Returns whether every model compiled. The checks of one that did not stay in the bundle, and fail there."""
    target = targets.resolve(arguments.target)
    checks, builds = planning.plan(target, arguments.size, arguments.parts, arguments.only)
    (root / "checks.pickle").write_bytes(pickle.dumps((target.name, checks)))
    with Compiles(root, builds, SECONDS_OF_A_COMPILE) as compiles:
        for check in checks:
            print(f"{check.title}: {compiles.futures[check.folder].exception() or 'compiled'}", flush=True)
    return not any(future.exception() for future in compiles.futures.values())


def write(root: Path, output: Path) -> None:
    """A checkpoint's weights repeat, but further apart than zip's own compression looks."""
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(root.rglob("*")):
            if file.stat().st_size < LARGE:
                archive.write(file, file.relative_to(root))
                continue
            with (
                file.open("rb") as source,
                archive.open(f"{file.relative_to(root)}.packed", "w") as member,
                lzma.open(member, "wb", preset=1) as compressed,
            ):
                shutil.copyfileobj(source, compressed, LARGE)


def build(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        shutil.copytree(Path(scaledmm.__file__).parent, root / "scaledmm", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(Path(__file__).with_name("start.py"), root / "__main__.py")
        shutil.copy(Path(__file__).with_name("run.py"), root)
        if not arguments.no_wheels:
            add_wheels(root, arguments.python, arguments.machine)
        complete = add_checks(root, arguments)
        write(root, arguments.output)
    print(f"wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")
    return 0 if complete else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a name that `scaledmm targets` lists")
    parser.add_argument("-o", "--output", type=Path, default=Path("check.zip"))
    check_gpu.add_size(parser)
    check_gpu.add_choice(parser)
    parser.add_argument("--python", default="3.12", help="Python's version on the GPU machine")
    parser.add_argument("--machine", default="x86_64", help="its CPU, as `uname -m` names it")
    parser.add_argument("--no-wheels", action="store_true", help="it has IREE's runtime and its three packages already")
    arguments = parser.parse_args()
    return guarded(parser.prog, lambda: build(arguments))


if __name__ == "__main__":
    sys.exit(main())
