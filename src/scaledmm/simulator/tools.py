"""The programs and libraries that the extra `scaledmm[interpret]` installs."""

import importlib.metadata
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import CompilerError, InputError

_FILES = {"ziglang": "ziglang/zig", "rocm-llvm-python": "rocm/llvm/librocmllvm.so"}
_NEEDED = {"cuda": ("ziglang",), "rocm": ("ziglang", "rocm-llvm-python", "pyelftools", "msgpack")}


def check_installed(backend: str) -> None:
    for name in _NEEDED[backend]:
        _distribution(name)


def find(name: str) -> Path:
    return Path(str(_distribution(name).locate_file(_FILES[name])))


def _distribution(name: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        limit = ", on x86-64" if name == "rocm-llvm-python" else ""
        raise InputError(f"interpreting a GPU's code needs {name}; install scaledmm[interpret]{limit}") from None


def output_of(done: subprocesses.Finished, purpose: str) -> str:
    if done.returncode:
        raise CompilerError(f"{purpose} failed ({subprocesses.ending(done)}): {done.stderr.strip()[-2000:]}")
    return done.stdout
