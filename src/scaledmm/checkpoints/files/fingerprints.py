"""What the cache knows a checkpoint by. It changes whenever a file that a compile may read does."""

from __future__ import annotations

import os
from pathlib import Path

from scaledmm.checkpoints.files import pipelines
from scaledmm.checkpoints.files.sources import DESCRIPTIONS, weight_files
from scaledmm.core import documents
from scaledmm.driver import digests
from scaledmm.runtime import workers
from scaledmm.runtime.artifact import safetensors

_ALWAYS_HASHED_BYTES = 2**26
_MOUNTS = Path("/proc/self/mountinfo")
# On these, a write through a memory map moves the file's times if its page was clean. On tmpfs, for one, it need not.
_DATING_EVERY_WRITE = ("ext4", "xfs")


def fingerprint(folder: Path) -> str:
    patterns = *DESCRIPTIONS, *pipelines.VOCABULARIES, *pipelines.nested_patterns(folder)
    others = (path for pattern in patterns for path in folder.glob(pattern))
    paths = sorted(filter(Path.is_file, {*weight_files(pipelines.transformer(folder)), *others}))
    return repr([(str(path.relative_to(folder)), _stamp(path) or _digest(path)) for path in paths])


def _digest(path: Path) -> bytes:
    return digests.of_buffers([memoryview(safetensors.map_file(path))], workers.count(None))[0]


def _stamp(path: Path) -> tuple[object, ...] | None:
    """Spares reading a large file, where its times can be made to show every later write."""
    with documents.open_file(path) as file:
        try:
            status = os.fstat(file.fileno())
            if status.st_size <= _ALWAYS_HASHED_BYTES or _file_system(status.st_dev) not in _DATING_EVERY_WRITE:
                return None
            os.fdatasync(file.fileno())  # cleans every page, in whichever process it is mapped
        except OSError:
            return None
        return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _file_system(device: int) -> str | None:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split(" ") for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n") if line)
    return next((fields[fields.index("-") + 1] for fields in mounts if fields[2] == number), None)
