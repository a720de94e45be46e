"""What each kernel of a compiled GPU module takes of a multiprocessor, read from the module's own code."""

from __future__ import annotations

import importlib.resources
import importlib.util
import re
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import InputError
from scaledmm.runtime.artifact import manifest
from scaledmm.runtime.artifact.folder import Folder

_PTX = re.compile(rb"\n\.version [\d.]+\n\.target (?P<arch>sm_\w+)[^\0]*")
_AMD_NOTE = re.compile(rb"\x07\0\0\0(?P<size>....)\x20\0\0\0AMDGPU\0\0", re.DOTALL)  # ELF's, with the metadata


@dataclass(frozen=True)
class Resources:
    kernel: str
    threads: int
    registers: int  # of each thread
    shared_bytes: int | None  # unknown for a CUDA kernel that IREE generates
    spilled_bytes: int  # of each thread
    grid: str | None = None  # unknown for any kernel that IREE generates


def of_kernels(folder: Folder) -> list[Resources]:
    backend, launches = folder.manifest.target.backend, folder.manifest.launches
    if backend not in _READERS:
        raise InputError(f"only kernels for CUDA and ROCm have such resources, and the target is {backend}")
    package, reader = _READERS[backend]
    if importlib.util.find_spec(package) is None:
        raise InputError(f"reading the kernels' resources needs {package}; install scaledmm[{backend}]")
    read = reader(bytes(folder.contents[manifest.MODULE]))
    found = [replace(each, **asdict(launches[each.kernel])) if each.kernel in launches else each for each in read]
    return sorted(found, key=lambda each: (not each.grid, each.kernel))


def _from_ptx(module: bytes) -> Iterator[Resources]:
    """By the ptxas that comes with Triton. The driver's own may be another version, and differ a little."""
    ptxas = Path(str(importlib.resources.files("triton") / "backends/nvidia/bin/ptxas-blackwell"))
    for found in _PTX.finditer(module):
        text = found[0].decode()
        with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
            Path(scratch, "kernels.ptx").write_text(text)
            done = subprocesses.run([ptxas, "-v", f"-arch={found['arch'].decode()}", "kernels.ptx"], cwd=Path(scratch))
        if done.returncode:
            raise InputError(f"ptxas refuses the module's code ({done.stderr.strip()[:300]}); compile the model again")
        for name, report in re.findall(r"entry function '(.+?)'(.*?Used [^\n]*)", done.stderr, re.DOTALL):
            threads = _number(r"\.(?:req|max)ntid (\d+)", text[text.index(f".entry {name}(") :])
            yield Resources(name, threads, _number(r"Used (\d+)", report), None, _number(r"(\d+) bytes spill", report))


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def _from_code_objects(module: bytes) -> Iterator[Resources]:
    import msgpack

    keys = (
        ".name",
        ".max_flat_workgroup_size",
        ".vgpr_count",
        ".group_segment_fixed_size",
        ".private_segment_fixed_size",
    )
    for note in _AMD_NOTE.finditer(module):
        (size,) = struct.unpack("<I", note["size"])
        for kernel in msgpack.unpackb(module[note.end() : note.end() + size])["amdhsa.kernels"]:
            yield Resources(*(kernel[key] for key in keys))


_READERS = {"cuda": ("triton", _from_ptx), "rocm": ("msgpack", _from_code_objects)}
