"""sm_100's `tcgen05` instructions, which multiply into a block's tensor memory: 128 lanes of 512 words.

An address has the lane in its upper half and the column in its lower ("Tensor Memory Addressing").
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.ptx import matrix, mbarriers
from scaledmm.simulator.ptx.rules import SHARED, WARP, one_of, rule
from scaledmm.simulator.ptx.source import Address
from scaledmm.simulator.ptx.threads import Threads
from scaledmm.simulator.races.order import Queue
from scaledmm.simulator.races.shadow import Shadow

_LANES, _COLUMNS = 128, 512
_ONE_BLOCK = r"cta_group::1"
_RUN = 16  # lanes that every instruction here touches together
# Tensor memory needs no proxy fence, so all three count as that proxy's.
UNIT = Queue("tcgen05.commit and a wait for its mbarrier", in_order=True, async_proxy=True)
_LOADS, _STORES = (Queue(f"tcgen05.wait::{name}", async_proxy=True) for name in ("ld", "st"))


class _TensorMemory:
    def __init__(self, threads: Threads) -> None:
        self.words = np.full((threads.blocks, _LANES, _COLUMNS), 0xFFFFFFFF, np.uint32)
        self.allocated = np.zeros((threads.blocks, _COLUMNS + 1), bool)
        self._threads, self._shadow = threads, Shadow(threads.order, _LANES // _RUN * _COLUMNS, "tensor memory")

    def read(self, issuers: Array, lanes: Array, columns: Array) -> Array:
        """The three broadcast together."""
        return self.words[self._touched(self._shadow.read, issuers, lanes, columns)]

    def write(self, issuers: Array, lanes: Array, columns: Array, words: Array | int) -> None:
        self.words[self._touched(self._shadow.write, issuers, lanes, columns)] = words

    def _touched(
        self, access: Callable[..., Any], issuers: Array, lanes: Array, columns: Array
    ) -> tuple[Array, Array, Array]:
        threads = self._threads
        places = self.checked(threads.block[issuers], lanes, columns)
        warps, lanes, columns = np.broadcast_arrays(threads.grid_warp[issuers], lanes, columns)
        first = lanes % _RUN == 0
        access(threads.queue, warps[first], 0 * warps[first], lanes[first] // _RUN * _COLUMNS + columns[first], 1)
        return places

    def checked(self, blocks: Array, lanes: Array, columns: Array) -> tuple[Array, Array, Array]:
        if (lanes >= _LANES).any() or not self.allocated[blocks, np.minimum(columns, _COLUMNS)].all():
            raise KernelFaultError("a stray access to tensor memory")
        return blocks, lanes, columns


def _first_lanes(threads: Threads) -> Array:
    return np.flatnonzero(matrix.whole_groups(threads, WARP)) * WARP


@rule(rf"tcgen05\.alloc\.{_ONE_BLOCK}\.sync\.aligned\.{SHARED}\.b32", WARP)
def _allocate(threads: Threads, address: Address, count: str) -> None:
    """From the top, so that a kernel which takes its address for 0 strays."""
    allocated, count, starts = threads.state(_TensorMemory).allocated, int(count, 0), np.zeros(threads.count, "u4")
    for thread in _first_lanes(threads):
        start = starts[thread] = _COLUMNS - allocated[threads.block[thread]].sum() - count
        allocated[threads.block[thread], start : start + count] = True
    first = threads.active & (threads.lane == 0)
    threads.store("shared", threads.address(address, "shared"), starts[:, None].view("u1"), first)


@rule(rf"tcgen05\.dealloc\.{_ONE_BLOCK}\.sync\.aligned\.b32", WARP)
def _free(threads: Threads, address: str, count: str) -> None:
    memory, first = threads.state(_TensorMemory), _first_lanes(threads)[:, None]
    columns = threads.read(address, "s32")[first] + np.arange(int(count, 0))
    memory.write(first[..., None], np.arange(0, _LANES, _RUN), columns[..., None], 0xFFFFFFFF)
    memory.allocated[threads.block[first], columns] = False


@rule(rf"tcgen05\.relinquish_alloc_permit\.{_ONE_BLOCK}\.sync\.aligned", WARP)
@rule(r"tcgen05\.fence::(?:before|after)_thread_sync")
def _no_effect(threads: Threads) -> None:
    """The fences only keep the assembler from moving instructions across a barrier."""


@rule(r"tcgen05\.wait::(?P<name>ld|st)\.sync\.aligned", WARP)
def _wait(threads: Threads, *, name: str) -> None:
    queue = _LOADS if name == "ld" else _STORES
    threads.order.commit(queue, threads.active_warps)
    threads.order.wait(queue, threads.active_warps)


@rule(rf"tcgen05\.commit\.{_ONE_BLOCK}\.mbarrier::arrive::one\.shared::cluster\.b64")
def _commit(threads: Threads, address: Address) -> None:
    mbarriers.arrive(threads, address, after=UNIT)


# The lane and the column of register r of thread t. "Matrix fragments for shape ..." under "tcgen05 Memory Layout";
# cute/atom/copy_traits_sm100.hpp.
_SHAPES = {
    "32x32b": lambda t, r, _: (t, r),
    "16x32bx2": lambda t, r, second_half: (t % 16, r + t // 16 * second_half),
}


@rule(rf"tcgen05\.(?P<name>ld)\.sync\.aligned\.{one_of('shape', _SHAPES)}\.x\d+\.b32", WARP, _LOADS)
@rule(rf"tcgen05\.(?P<name>st)\.sync\.aligned\.{one_of('shape', _SHAPES)}\.x\d+\.b32", WARP, _STORES)
def _move(threads: Threads, *operands: Any, name: str, shape: str) -> None:
    memory, chosen = threads.state(_TensorMemory), np.flatnonzero(threads.active)[:, None]
    matrix.whole_groups(threads, WARP)
    registers, address, *offset = operands if name == "ld" else (operands[-1], *operands[:-1])
    first_lane, first_column = np.divmod(threads.address(address, "shared")[chosen], 1 << 16)
    lane, column = _SHAPES[shape](threads.lane[chosen], np.arange(len(registers)), int(offset[0], 0) if offset else 0)
    if ((first_lane + lane) // WARP != threads.warp[chosen] % 4).any():
        raise KernelFaultError("a warp reaches outside its own quarter of the lanes")
    places = chosen, first_lane + lane, first_column + column
    if name == "st":
        memory.write(*places, threads.words(registers)[threads.active])
    else:
        words = np.zeros((threads.count, len(registers)), "u4")
        words[threads.active] = memory.read(*places)
        for register, loaded in zip(registers, words.T, strict=True):
            threads.write(register, loaded)  # a reader needs no wait: "Register dependencies, same thread"


@rule(rf"tcgen05\.cp\.{_ONE_BLOCK}\.(?:warpx4\.32x128b|32x128b\.warpx4)", queue=UNIT)
def _copy(threads: Threads, address: Address, descriptor: str) -> None:
    """Each quarter of the lanes gets 32 rows of 16 bytes. `SM100_UTCCP_4x32dp128bit_1cta` in cute/arch/."""
    chosen = np.flatnonzero(threads.active)
    words = matrix.stored_tile(threads, chosen, descriptor, WARP, depth=16).view("u4")
    issuers = chosen[:, None, None]
    lane, column = np.divmod(threads.address(address, "shared")[issuers], 1 << 16)
    places = issuers, lane + np.arange(_LANES)[:, None], column + np.arange(4)
    threads.state(_TensorMemory).write(*places, np.tile(words, (1, 4, 1)))


# What the format fields of the instruction descriptor mean, for each kind.
_EIGHT_BITS, _FOUR_BITS = {0: "e4m3", 1: "e5m2"}, {1: "e2m1"}
_KINDS = {"f16": {0: "f16", 1: "bf16"}, "f8f6f4": _EIGHT_BITS, "mxf8f6f4": _EIGHT_BITS}
_KINDS |= {"mxf4": _FOUR_BITS, "mxf4nvf4": _FOUR_BITS}
_UNKNOWN_FIELDS = 1 << 31 | 3 << 13 | 0xF  # a longer K, negation, saturation and sparsity


@rule(
    rf"tcgen05\.mma\.{_ONE_BLOCK}\.kind::{one_of('kind', _KINDS)}(?:\.block_scale\.block(?P<block>16|32))?", queue=UNIT
)
def _multiply(
    threads: Threads, d: Address, a: Address | str, b: str, descriptor: str, *rest: Any, kind: str, block: str | None
) -> None:
    """One thread starts it. "Instruction descriptor"; `InstrDescriptor` in cute/arch/mma_sm100_desc.hpp."""
    memory, (*scales, keep) = threads.state(_TensorMemory), rest
    for thread in np.flatnonzero(threads.active):
        bits = int(threads.read(descriptor, "u32")[thread])
        m, n, types = (
            (bits >> 24 & 31) << 4,
            (bits >> 17 & 63) << 3,
            [_KINDS[kind].get(bits >> at & 7, "") for at in (7, 10)],
        )
        known = m == _LANES if block else m in (64, _LANES) and bits >> 4 & 3 == 1
        if not known or not all(types) or bits & _UNKNOWN_FIELDS or not (isinstance(a, str) or kind == "f16"):
            raise KernelFaultError(f"the interpreter does not know the instruction descriptor {bits:#x}")

        def places(address: Address, lanes: Array, columns: Array, thread: Any = thread) -> tuple[Array, Array, Array]:
            lane, column = divmod(threads.address(address, "shared")[thread], 1 << 16)
            return thread, lane + lanes, column + columns

        # Each quarter of the lanes works on a quarter of the rows ("Data Path Layout Organization", D and F).
        quarter, row, column = np.arange(4)[:, None], np.arange(m // 4), np.arange(n)
        if isinstance(a, str):
            left = matrix.tile(threads, np.array([thread]), a, m, types[0], bits >> 15 & 1).reshape(4, m // 4, -1)
        else:
            # In tensor memory, a row of A lies in its result's lane, two values a column ("Packing formats of elements
            # in Tensor and Shared memory"; `tmem_frg` in cute/atom/mma_traits_sm100.hpp).
            words = memory.read(*places(a, (WARP * quarter + row)[..., None], np.arange(matrix.K_BYTES // 4)))
            left = formats.unpack(words.view("u1"), types[0])
        right = matrix.tile(threads, np.array([thread]), b, n, types[1], bits >> 16 & 1)
        if block:
            # Row i's scales are bytes of the word at lane i % 32 and column i // 32, and each quarter reads its own
            # copy ("Scale Factor A ID" and "B ID"; `tmem_sf_frg` in cute/atom/mma_traits_sm100.hpp).
            count, type = 8 * matrix.K_BYTES // formats.bits(types[0]) // int(block), ("e4m3", "e8m0")[bits >> 23 & 1]
            a_words = memory.read(*places(scales[0], WARP * quarter + row, quarter))
            b_words = memory.read(*places(scales[1], WARP * quarter + column % WARP, column // WARP))
            left = matrix.scaled(left, a_words[..., None].view("u1")[..., bits >> 29 & 3 :][..., :count], type)
            right = matrix.scaled(right, b_words[..., None].view("u1")[..., bits >> 4 & 3 :][..., :count], type)
        results = places(d, (WARP * quarter + row)[..., None], column)
        total = matrix.multiply(left, right) + (
            memory.read(*results).view("f4") if threads.read(keep, "pred")[thread] else 0
        )
        memory.write(*results, total.astype("f4").view("u4"))
