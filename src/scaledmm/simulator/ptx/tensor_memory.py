"""sm_100's `tcgen05` instructions, which multiply into a block's tensor memory: 128 lanes of 512 words.

An address has the lane in its upper half and the column in its lower ("Tensor Memory Addressing").
"""

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.ptx import matrix, warps
from scaledmm.simulator.ptx.rules import SHARED, WARP, one_of, rule

_LANES, _COLUMNS = 128, 512
_ONE_BLOCK = r"cta_group::1"


class _TensorMemory:
    def __init__(self, threads):
        self.words = np.full((threads.blocks, _LANES, _COLUMNS), 0xFFFFFFFF, np.uint32)
        self.allocated = np.zeros((threads.blocks, _COLUMNS + 1), bool)

    def checked(self, blocks, lanes, columns):
        if (lanes >= _LANES).any() or not self.allocated[blocks, np.minimum(columns, _COLUMNS)].all():
            raise KernelFaultError("a stray access to tensor memory")
        return blocks, lanes, columns


def _first_lanes(threads):
    return np.flatnonzero(matrix.whole_groups(threads, WARP)) * WARP


@rule(rf"tcgen05\.alloc\.{_ONE_BLOCK}\.sync\.aligned\.{SHARED}\.b32", WARP)
def _allocate(threads, address, count):
    """From the top, so that a kernel which takes its address for 0 strays."""
    allocated, count, starts = threads.state(_TensorMemory).allocated, int(count, 0), np.zeros(threads.count, "u4")
    for thread in _first_lanes(threads):
        start = starts[thread] = _COLUMNS - allocated[threads.block[thread]].sum() - count
        allocated[threads.block[thread], start : start + count] = True
    first = threads.active & (threads.lane == 0)
    threads.store("shared", threads.address(address, "shared"), starts[:, None].view("u1"), first)


@rule(rf"tcgen05\.dealloc\.{_ONE_BLOCK}\.sync\.aligned\.b32", WARP)
def _free(threads, address, count):
    memory, first = threads.state(_TensorMemory), _first_lanes(threads)[:, None]
    columns = threads.read(address, "s32")[first] + np.arange(int(count, 0))
    memory.checked(threads.block[first], np.array(0), columns)
    memory.allocated[threads.block[first], columns] = False


@rule(rf"tcgen05\.(?:relinquish_alloc_permit\.{_ONE_BLOCK}|wait::ld|wait::st)\.sync\.aligned", WARP)
@rule(r"tcgen05\.fence::(?:before|after)_thread_sync")
def _order(threads):
    """Each instruction has ended before the next."""


@rule(rf"tcgen05\.commit\.{_ONE_BLOCK}\.mbarrier::arrive::one\.shared::cluster\.b64")
def _commit(threads, address):
    warps.arrive(threads, address)


# The lane and the column of register r of thread t. "Matrix fragments for shape ..." under "tcgen05 Memory Layout";
# cute/atom/copy_traits_sm100.hpp.
_SHAPES = {
    "32x32b": lambda t, r, _: (t, r),
    "16x32bx2": lambda t, r, second_half: (t % 16, r + t // 16 * second_half),
}


@rule(rf"tcgen05\.(?P<name>ld|st)\.sync\.aligned\.{one_of('shape', _SHAPES)}\.x\d+\.b32", WARP)
def _move(threads, *operands, name, shape):
    memory, chosen = threads.state(_TensorMemory), np.flatnonzero(threads.active)[:, None]
    matrix.whole_groups(threads, WARP)
    registers, address, *offset = operands if name == "ld" else (operands[-1], *operands[:-1])
    first_lane, first_column = np.divmod(threads.address(address, "shared")[chosen], 1 << 16)
    lane, column = _SHAPES[shape](threads.lane[chosen], np.arange(len(registers)), int(offset[0], 0) if offset else 0)
    if ((first_lane + lane) // WARP != threads.warp[chosen] % 4).any():
        raise KernelFaultError("a warp reaches outside its own quarter of the lanes")
    places = memory.checked(threads.block[chosen], first_lane + lane, first_column + column)
    if name == "st":
        memory.words[places] = threads.words(registers)[threads.active]
    else:
        words = np.zeros((threads.count, len(registers)), "u4")
        words[threads.active] = memory.words[places]
        threads.write_words(registers, words)


# What the format fields of the instruction descriptor mean, for each kind.
_EIGHT_BITS, _FOUR_BITS = {0: "e4m3", 1: "e5m2"}, {1: "e2m1"}
_KINDS = {"f16": {0: "f16", 1: "bf16"}, "f8f6f4": _EIGHT_BITS, "mxf8f6f4": _EIGHT_BITS}
_KINDS |= {"mxf4": _FOUR_BITS, "mxf4nvf4": _FOUR_BITS}
_UNKNOWN_FIELDS = 1 << 31 | 3 << 13 | 0xF  # a longer K, negation, saturation and sparsity


@rule(rf"tcgen05\.mma\.{_ONE_BLOCK}\.kind::{one_of('kind', _KINDS)}(?:\.block_scale\.block(?P<block>16|32))?")
def _multiply(threads, d, a, b, descriptor, *rest, kind, block):
    """One thread starts it. "Instruction descriptor"; `InstrDescriptor` in cute/arch/mma_sm100_desc.hpp."""
    memory, (*scales, keep) = threads.state(_TensorMemory), rest
    for thread in np.flatnonzero(threads.active):
        bits, owner = int(threads.read(descriptor, "u32")[thread]), threads.block[thread]
        m, n, types = (
            (bits >> 24 & 31) << 4,
            (bits >> 17 & 63) << 3,
            [_KINDS[kind].get(bits >> at & 7) for at in (7, 10)],
        )
        known = m == _LANES if block else m in (64, _LANES) and bits >> 4 & 3 == 1
        if not known or None in types or bits & _UNKNOWN_FIELDS or not (isinstance(a, str) or kind == "f16"):
            raise KernelFaultError(f"the interpreter does not know the instruction descriptor {bits:#x}")

        def places(address, lanes, columns, thread=thread, owner=owner):
            lane, column = divmod(threads.address(address, "shared")[thread], 1 << 16)
            return memory.checked(owner, lane + lanes, column + columns)

        # Each quarter of the lanes works on a quarter of the rows ("Data Path Layout Organization", D and F).
        quarter, row, column = np.arange(4)[:, None], np.arange(m // 4), np.arange(n)
        if isinstance(a, str):
            left = matrix.tile(threads, [thread], a, m, types[0], bits >> 15 & 1).reshape(4, m // 4, -1)
        else:
            # In tensor memory, a row of A lies in its result's lane, two values a column ("Packing formats of elements
            # in Tensor and Shared memory"; `tmem_frg` in cute/atom/mma_traits_sm100.hpp).
            words = memory.words[places(a, (WARP * quarter + row)[..., None], np.arange(matrix.K_BYTES // 4))]
            left = formats.unpack(words.view("u1"), types[0])
        right = matrix.tile(threads, [thread], b, n, types[1], bits >> 16 & 1)
        if block:
            # Row i's scales are bytes of the word at lane i % 32 and column i // 32, and each quarter reads its own
            # copy ("Scale Factor A ID" and "B ID"; `tmem_sf_frg` in cute/atom/mma_traits_sm100.hpp).
            count, type = 8 * matrix.K_BYTES // formats.bits(types[0]) // int(block), ("e4m3", "e8m0")[bits >> 23 & 1]
            a_words = memory.words[places(scales[0], WARP * quarter + row, quarter)]
            b_words = memory.words[places(scales[1], WARP * quarter + column % WARP, column // WARP)]
            left = matrix.scaled(left, a_words[..., None].view("u1")[..., bits >> 29 & 3 :][..., :count], type)
            right = matrix.scaled(right, b_words[..., None].view("u1")[..., bits >> 4 & 3 :][..., :count], type)
        results = places(d, (WARP * quarter + row)[..., None], column)
        total = matrix.multiply(left, right) + (
            memory.words[results].view("f4") if threads.read(keep, "pred")[thread] else 0
        )
        memory.words[results] = total.astype("f4").view("u4")
