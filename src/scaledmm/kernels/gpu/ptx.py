"""Has Triton compile a kernel in a child process, and fits the PTX to IREE's way of launching it."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import CompilerError

ENTRY = "matmul"
_SCRIPT = Path(__file__).with_name("triton_kernel.py")
_SPEC, _ANSWER = "spec.json", "answer.json"


@dataclass(frozen=True)
class Compiled:
    ptx: str  # its first line is a comment that holds the specification
    threads: int
    shared_bytes: int


def triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def compile_kernel(spec: str) -> Compiled:
    """`spec` is one line of JSON, as triton_kernel.py reads it."""
    answer = _run_triton(spec)
    ptx = _without_scratch(answer["ptx"], len(json.loads(spec)["parameters"]))
    threads = re.findall(r"\.reqntid (\d+)", ptx)[0]
    return Compiled(f"// {spec}\n{ptx}", int(threads), answer["shared"])


def _run_triton(spec: str) -> dict:
    # Triton's switches would change the kernel unseen. Line information would put this machine's paths in it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    environment |= {name: os.environ[name] for name in ("TRITON_CACHE_DIR", "TRITON_HOME") if name in os.environ}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as name:
        folder = Path(name)
        (folder / _SPEC).write_text(spec)
        done = subprocesses.run([sys.executable, "-P", _SCRIPT, _SPEC, _ANSWER], cwd=folder, env=environment)
        if done.returncode:
            raise _failure(done, folder)
        return json.loads((folder / _ANSWER).read_text())


def _failure(done: subprocesses.Finished, folder: Path) -> CompilerError:
    reproducer = subprocesses.keep_reproducer(done, ["python", _SCRIPT.name, _SPEC, _ANSWER], [_SCRIPT, folder / _SPEC])
    last_line = done.stderr.strip().rpartition("\n")[2][:300]
    cause = f"crashed ({subprocesses.ending(done)})" if done.returncode < 0 else f"failed: {last_line}"
    return CompilerError(f"Triton {cause}; {reproducer} reproduces it, and portable kernels avoid it", reproducer)


def _without_scratch(ptx: str, count: int) -> str:
    """Triton appends pointers to scratch memory. IREE passes none, and the driver would read past its parameters."""
    for index in range(count, len(re.findall(r"^\s*\.param ", ptx, re.MULTILINE))):
        ptx = re.sub(rf",\s*\.param [^,)]*{ENTRY}_param_{index}\b", "", ptx, count=1)
        if re.search(rf"{ENTRY}_param_{index}\b", ptx):
            raise CompilerError("Triton's kernel uses scratch memory, which IREE cannot pass; install scaledmm[cuda]")
    return ptx
