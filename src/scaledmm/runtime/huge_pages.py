"""Has Linux keep a model's weights in pages of 2 MB, from which a core reads about a tenth faster."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys

from scaledmm.ops.registry import GROUPED_MATMUL
from scaledmm.runtime.artifact.folder import Folder

_COLLAPSE = 25  # MADV_COLLAPSE, which Python does not name
_LEAST_BYTES = 8 * 2**20


def ask_for(folder: Folder) -> None:
    """This reads the whole file, so it spares experts, of which a text may need few, and a file that crowds memory.

    It changes the system's cache of the file, so it serves every map of it, and costs nothing the second time.
    """
    record, file = folder.manifest, folder.weights_file.fileno()
    has_experts = any(call.get("op") == GROUPED_MATMUL.name for call in record.calls)
    if sys.platform != "linux" or record.target.backend != "cpu" or has_experts:
        return
    if _LEAST_BYTES <= os.fstat(file).st_size <= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        # Many kernels and file systems decline, and the weights then stay as they are.
        with contextlib.suppress(OSError), mmap.mmap(file, 0, access=mmap.ACCESS_READ) as weights:
            weights.madvise(_COLLAPSE)
