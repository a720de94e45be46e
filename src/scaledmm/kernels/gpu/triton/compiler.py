"""Has Triton compile a kernel, in a child process so that a crash is an error with a reproducer."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import CompilerError
from scaledmm.kernels.kernel import NoKernel
from scaledmm.targets.gpu import Gpu

_SCRIPT, _SOURCES = Path(__file__).with_name("compile_kernel.py"), Path(__file__).with_name("sources")
_SPEC, _CODE, _FACTS = "spec.json", "code", "facts.json"


@dataclass(frozen=True)
class Source:
    module: str
    function: str
    package: Path = _SOURCES


@dataclass(frozen=True)
class Compiled:
    code: bytes  # PTX, or an AMD code object
    threads: int
    shared_bytes: int
    spilled_bytes: int
    tensor_memory: int  # columns
    scratch_bytes: int  # of device memory for each block, where it keeps the descriptors for TMA
    parameters: int  # those of the source, and the ones that Triton appends


def refusal(gpu: Gpu) -> NoKernel | None:
    is_installed = importlib.util.find_spec("triton") is not None
    return None if is_installed else NoKernel(f"it needs Triton: install scaledmm[{gpu.backend}]")


@functools.cache
def compile_kernel(source: Source, spec: str) -> Compiled:
    """`spec` is one line of JSON, as compile_kernel.py reads it."""
    # Triton's switches would change the kernel unseen. Line information would put this machine's paths in it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "AMDGCN_"))}
    environment |= {name: os.environ[name] for name in ("TRITON_CACHE_DIR", "TRITON_HOME") if name in os.environ}
    environment |= {"TRITON_DISABLE_LINE_INFO": "1"}
    arguments = [f"{source.package.name}.{source.module}", source.function, _SPEC, _CODE, _FACTS]
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as name:
        folder = Path(name)
        (folder / _SPEC).write_text(spec)
        done = subprocesses.run(
            [sys.executable, "-P", _SCRIPT, source.package.parent, *arguments], cwd=folder, env=environment
        )
        if done.returncode:
            command = ["python", _SCRIPT.name, ".", *arguments]
            reproducer = subprocesses.keep_reproducer(done, command, [_SCRIPT, folder / _SPEC])
            shutil.copytree(source.package, reproducer / source.package.name)
            raise _failure(done, reproducer)
        return Compiled((folder / _CODE).read_bytes(), **json.loads((folder / _FACTS).read_text()))


def _failure(done: subprocesses.Finished, reproducer: Path) -> CompilerError:
    last_line = done.stderr.strip().rpartition("\n")[2][:300]
    cause = f"crashed ({subprocesses.ending(done)})" if done.returncode < 0 else f"failed: {last_line}"
    return CompilerError(f"Triton {cause}; {reproducer} reproduces it, and portable kernels avoid it", reproducer)
