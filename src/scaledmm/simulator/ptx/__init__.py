"""An interpreter of PTX, in which every thread of a grid is one element of a NumPy array.

An unknown instruction, a stray access, a race or a hang is a `KernelFaultError`. It knows nothing of speed, or of the
width of a matrix unit's accumulator.

Each module below adds a family of instructions to the table in rules.py. Quoted headings are those of NVIDIA's
"Parallel Thread Execution ISA", and `cute/` is CUTLASS's `include/cute/`.
"""

import math

import numpy as np

from scaledmm.simulator.memory import KernelFaultError, Memory, Shape, batches
from scaledmm.simulator.ptx import (  # noqa: F401 (they register rules)
    floats,
    integers,
    matrix,
    mbarriers,
    register_pool,
    source,
    tensor_memory,
    tma,
    transfers,
    warps,
)
from scaledmm.simulator.ptx.schedule import Schedule
from scaledmm.simulator.ptx.threads import Threads


def launch(
    image: bytes, name: str, grid: Shape, block: Shape, shared_bytes: int, values: list[int], memory: Memory
) -> None:
    kernel = source.parse(image.decode(), name)
    if math.prod(block) != kernel.threads:
        raise KernelFaultError(f"{name} is launched with a block of {block}, for {kernel.threads} threads")
    for blocks in batches(grid, kernel.threads, shared_bytes + len(kernel.images.get("shared", b""))):
        with np.errstate(all="ignore"):
            Schedule(Threads(kernel, grid, blocks, block, shared_bytes, values, memory)).run()
