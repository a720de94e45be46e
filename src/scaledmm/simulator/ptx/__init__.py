"""An interpreter of PTX, in which every thread of a grid is one element of a NumPy array.

It shows that indexing, decoding, register layouts and barriers' places are right. It knows nothing of timing, races,
or the width of a matrix unit's accumulator. An unknown instruction or a stray access is a `KernelFaultError`.

Each module below adds a family of instructions to the table in rules.py. Quoted headings are those of NVIDIA's
"Parallel Thread Execution ISA", and `cute/` is CUTLASS's `include/cute/`.
"""

import math

from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.ptx import floats, integers, matrix, schedule, source, tensor_memory, transfers, warps  # noqa: F401
from scaledmm.simulator.ptx.threads import Threads


def launch(image, name, grid, block, shared_bytes, values, memory):
    kernel = source.parse(image.decode(), name)
    if math.prod(block) != kernel.threads:
        raise KernelFaultError(f"{name} is launched with a block of {block}, for {kernel.threads} threads")
    schedule.run(kernel, Threads(kernel, grid, block, shared_bytes, values, memory))
