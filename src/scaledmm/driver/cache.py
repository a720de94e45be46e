"""Compiled folders and calibrations on disk, by key: bounded in size, and safe for several processes at once.

An entry is built beside the cache's others and renamed into place, so it is whole or absent. An opened folder is
mapped, so evicting it harms nobody.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scaledmm.core import records, versions
from scaledmm.core.options import Options
from scaledmm.errors import InputError
from scaledmm.runtime.artifact import folder, staging
from scaledmm.runtime.artifact.manifest import MANIFEST, MODULE, WEIGHTS

PLACE_VARIABLE, SIZE_VARIABLE = "SCALEDMM_CACHE_DIR", "SCALEDMM_CACHE_GB"
_DEFAULT_GB = 20.0
_ENTRY = re.compile(r"[0-9a-f]{64}")
_log = logging.getLogger("scaledmm")


def key(options: Options | None, *parts: str | bytes) -> str:
    """`parts` identify the program and its weights. The options, the tools and scaledmm's own source are added."""
    digest = hashlib.sha256(_toolchain())
    for part in (repr(records.encode(options)), *parts):
        digest.update(hashlib.sha256(part.encode(errors="surrogatepass") if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def load_or_build(key: str, build: Callable[[Path], None], read: Callable[[Path], Any] = folder.read) -> Any:
    """The cached entry, or else the one that `build` writes into the empty folder that it is given."""
    root, limit = place(), _limit()
    with contextlib.suppress(InputError):  # absent, or damaged: either way it is built
        found = read(root / key)
        with contextlib.suppress(OSError):
            os.utime(root / key)
        return found
    if limit:
        try:
            return _build_in_cache(root, key, build, read, limit)
        except staging.WriteError as error:
            _log.warning("not caching (%s); set %s to another folder", error, PLACE_VARIABLE)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        build(Path(scratch))
        return read(Path(scratch))


def _build_in_cache(
    root: Path, key: str, build: Callable[[Path], None], read: Callable[[Path], Any], limit: float
) -> Any:
    with contextlib.ExitStack() as stack:
        with staging.explained(root):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it gets run
            entry = stack.enter_context(staging.stage(root)) / key
            entry.mkdir(mode=0o700)  # it may hold a copy of private weights
        build(entry)
        built = read(entry)
        if _size(entry) <= limit:
            _admit(entry, root, limit)
        return built


def place() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(os.environ.get(PLACE_VARIABLE) or Path(home, "scaledmm")).absolute()


def _limit() -> float:
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{SIZE_VARIABLE} is {text!r}; it must be a number of gigabytes, or 0 to keep nothing")


@functools.cache
def _toolchain() -> bytes:
    tools = versions.installed((*versions.TOOLCHAIN, "triton", "torchao", "transformers", "tokenizers"))
    digest = hashlib.sha256(repr(tools).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.digest()


def _admit(entry: Path, root: Path, limit: float) -> None:
    """Moves `entry` in, after evicting its namesake and then the least recently used."""
    with contextlib.suppress(OSError), staging.locked(root, exclusive=True):
        total = _size(entry)
        for _, name, size in sorted(_entries(root), reverse=True):
            total += 0 if name == entry.name else size
            if name == entry.name or total > limit:
                shutil.rmtree((root / name).rename(entry.with_name(f"evicted-{name}")))
        os.utime(entry)
        entry.rename(root / entry.name)


def _entries(root: Path) -> Iterator[tuple[int, str, int]]:
    """When each was last used, its name and its size. Every compile lists them, and there may be thousands."""
    for entry in os.scandir(root):
        with contextlib.suppress(OSError):  # it is another user's, or no folder
            sizes = _sizes(entry) if _ENTRY.fullmatch(entry.name) else {}
            if MODULE in sizes or {MANIFEST, WEIGHTS} <= sizes.keys():
                yield entry.stat().st_mtime_ns, entry.name, sum(sizes.values())


def _sizes(entry: os.PathLike[str]) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in os.scandir(entry)}


def _size(entry: Path) -> int:
    return sum(_sizes(entry).values())
