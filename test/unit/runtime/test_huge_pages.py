import mmap
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from scaledmm.runtime import huge_pages

MB = 2**20


def small_pages(path):
    """Written in pieces, so that the system caches it in small pages."""
    with path.open("wb", buffering=0) as file:
        for _ in range(256):
            file.write(b"w" * (MB // 16))
        os.fsync(file.fileno())
    return path.open("rb")


def huge_kilobytes(file):
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        assert set(mapped[::MB]) == {ord("w")}
        return int(re.search(r"FilePmdMapped: *(\d+)", Path("/proc/self/smaps").read_text().partition(file.name)[2])[1])


@pytest.mark.parametrize(
    ("backend", "op", "gains"), [("cpu", "matmul", True), ("cpu", "grouped_matmul", False), ("cuda", "matmul", False)]
)
def test_only_weights_that_a_cpu_reads_whole_get_huge_pages(backend, op, gains, tmp_path):
    with small_pages(tmp_path / "trial") as trial, mmap.mmap(trial.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        try:
            mapped.madvise(25)
        except OSError as error:
            pytest.skip(f"this system gives files no huge pages: {error}")
    manifest = SimpleNamespace(target=SimpleNamespace(backend=backend), calls=[{"op": op}])
    with small_pages(tmp_path / "weights") as file:
        huge_pages.ask_for(SimpleNamespace(manifest=manifest, weights_file=file))
        assert bool(huge_kilobytes(file)) == gains
