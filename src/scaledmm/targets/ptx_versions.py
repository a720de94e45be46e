"""Which of NVIDIA's drivers reads which version of PTX."""

from __future__ import annotations

import mmap
import re

from scaledmm.errors import DeviceError
from scaledmm.targets.drivers import Cuda

# The release of CUDA that brought each version, and its first driver for Linux.
_FIRST_READER = {
    "7.3": ((11, 3), 465),
    "7.8": ((11, 8), 520),
    "8.0": ((12, 0), 525),
    "8.4": ((12, 4), 550),
    "8.6": ((12, 7), 565),
    "8.7": ((12, 8), 570),
    "8.8": ((12, 9), 575),
}


def check_driver(driver: Cuda, module: bytes | mmap.mmap) -> None:
    """Raises DeviceError unless the driver reads all the PTX in a compiled module, which holds it as text."""
    versions = {found.decode() for found in re.findall(rb"\n\.version (\d+\.\d+)\n\.target sm_", module)}
    cuda, release = max((_FIRST_READER[version] for version in versions & _FIRST_READER.keys()), default=((0, 0), 0))
    if (serves := driver.version()) < cuda:
        raise DeviceError(
            f"the model's kernels need NVIDIA's driver {release} or later (CUDA {cuda[0]}.{cuda[1]}), but this one "
            f"serves only CUDA {serves[0]}.{serves[1]}; update the driver, or install its forward-compatibility package"
        )
