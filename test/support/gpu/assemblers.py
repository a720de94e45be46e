"""NVIDIA's assemblers, from its wheels. A user's driver assembles our PTX, and may hold any from the oldest on.

`python test/support/gpu/assemblers.py` installs them, each in a folder of its own in this environment.
"""

import functools
import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The first release with a wheel that reads each version of PTX. CUDA 11.3 and 12.7 have none.
OLDEST = {"7.3": "11.8.89", "7.8": "11.8.89", "8.0": "12.0.76", "8.4": "12.4.99", "8.6": "12.8.61", "8.7": "12.8.61"}
OLDEST |= {"8.8": "12.9.41"}
NEWEST = "13.5.37"
_RELEASES = sorted({*OLDEST.values(), NEWEST})
_FOLDER = Path(sys.prefix, "ptxas")


@dataclass(frozen=True)
class Assembled:
    report: str
    cubin: Path

    @property
    def spilled_bytes(self):
        return sum(map(int, re.findall(r"(\d+) bytes spill", self.report)))

    @property
    def injected_waits(self):
        """Where ptxas says that it has had to wait for a `wgmma`."""
        return re.findall(r".*\(C751[047]\).*", self.report)

    def sass(self):
        command = _tritons("nvdisasm"), "--print-code", self.cubin
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _tritons(tool):
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin" / tool


def _ptxas(release):
    return next((_FOLDER / release).glob("nvidia/*/bin/ptxas"), None)


def are_installed():
    return all(map(_ptxas, _RELEASES))


def oldest(file):
    return OLDEST[re.search(r"\n\.version (\S+)", file.read_text())[1]]


@functools.cache
def assemble(file, release=NEWEST):
    """Where the newest is not installed, Triton's stands in for it."""
    tool = _ptxas(release) or {NEWEST: _tritons("ptxas-blackwell")}[release]
    arch, cubin = re.search(r"\.target (\w+)", file.read_text())[1], file.with_suffix(f".{release}.cubin")
    done = subprocess.run([tool, "-v", f"-arch={arch}", file, "-o", cubin], capture_output=True, text=True)
    assert done.returncode == 0, f"ptxas {release}: {done.stderr}"
    return Assembled(done.stderr, cubin)


def install():
    for release in (release for release in _RELEASES if not _ptxas(release)):
        name = "nvidia-cuda-nvcc" + {"11": "-cu11", "12": "-cu12"}.get(release[:2], "")
        options = "--quiet", "--disable-pip-version-check", "--no-deps", "--target", _FOLDER / release
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"{name}=={release}"], check=True)


if __name__ == "__main__":
    install()
