"""`setmaxnreg`, by which a block's warps hand each other the registers that it was launched with."""

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.ptx.rules import WARP, rule
from scaledmm.simulator.ptx.threads import Threads

_OF_A_MULTIPROCESSOR = 65536


class _Pool:
    def __init__(self, threads: Threads) -> None:
        at_launch = threads.kernel.registers
        if not 0 < at_launch * threads.block_size <= _OF_A_MULTIPROCESSOR:
            raise KernelFaultError("it needs a .maxnreg with which a multiprocessor can hold the block")
        self.held = np.full(threads.order.count, at_launch)  # by each thread of each warp
        self.free = np.zeros(threads.blocks, int)


@rule(r"setmaxnreg\.(?P<change>inc|dec)\.sync\.aligned\.u32", WARP, waits=True)
def _set(threads: Threads, count: str, *, change: str) -> Array:
    """A warp that asks for more waits until others have given them up. Triton's warps each do so at their own place."""
    pool, waiting = threads.state(_Pool), np.zeros(threads.order.count, bool)
    for warp in np.flatnonzero(threads.active_warps):
        more, block = int(count, 0) - pool.held[warp], threads.order.block[warp]
        if more < 0 if change == "inc" else more > 0:
            raise KernelFaultError(f"the warp has {pool.held[warp]} registers")
        waiting[warp] = more > pool.free[block]
        if not waiting[warp]:
            pool.held[warp] += more
            pool.free[block] -= more
    return threads.active & waiting[threads.grid_warp]
