"""The matrix instructions of warps and of warpgroups. Products are summed in float64, and rounded once."""

from typing import Any

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.memory import Array, KernelFaultError, Mask
from scaledmm.simulator.ptx.rules import SHARED, WARP, WARPGROUP, flag, rule
from scaledmm.simulator.ptx.source import Registers
from scaledmm.simulator.ptx.threads import Threads
from scaledmm.simulator.races.order import Queue, RaceError

_ELEMENTS = r"(?P<a_type>f16|bf16|e4m3|e5m2|e2m1)\.(?P<b_type>f16|bf16|e4m3|e5m2|e2m1)"
_WGMMA = Queue("wgmma.wait_group", async_proxy=True)
K_BYTES = 32  # of each row, in every instruction here


def whole_groups(threads: Threads, size: int) -> Array:
    """Which warps or warpgroups are active. None may be so in part."""
    active = threads.active.reshape(-1, size)
    if (active.any(1) != active.all(1)).any():
        raise KernelFaultError(f"only some of a group of {size} threads execute it")
    return active[:, 0]


def _fragments(threads: Threads, registers: list[str], type: str) -> list[Array]:
    """[warp, 8 rows, values] for each register. Lane 4g + t holds the t-th run of values of row g.

    "Matrix Fragments for mma.m16n8k16", k32 and k64; `ALayout` and `BLayout` in cute/atom/mma_traits_sm80.hpp and
    mma_traits_sm120.hpp.
    """
    return [formats.unpack(threads.read(register, "b32").reshape(-1, 8, 4), type) for register in registers]


def _a_from_registers(threads: Threads, registers: list[str], type: str) -> Array:
    top_left, bottom_left, top_right, bottom_right = _fragments(threads, registers, type)
    return np.block([[top_left, top_right], [bottom_left, bottom_right]])


def _accumulate(threads: Threads, results: list[str], product: Array, addends: list[str], keep: Mask = True) -> None:
    """`product` is [warp, 16, N]. For each 8 columns, lane 4g + t has columns 2t and 2t + 1 of rows g and g + 8.

    `SM80_16x8_Row` in cute/atom/mma_traits_sm80.hpp, and `CLayout_64xN` in mma_traits_sm90_gmma.hpp.
    """
    parts = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(threads.count, -1)
    totals = parts + np.where(keep, threads.words(addends).view("f4"), 0)
    threads.write_words(results, totals.astype("f4").view("u4"))


def _check_depth(k: str, *types: str) -> None:
    if any(int(k) * formats.bits(type) != 8 * K_BYTES for type in types):
        raise KernelFaultError("the interpreter does not know this shape")


@rule(rf"mma\.sync\.aligned\.m16n8k(?P<k>\d+)\.row\.col\.f32\.{_ELEMENTS}\.f32", WARP)
@rule(
    r"mma\.sync\.aligned\.m16n8k(?P<k>\d+)\.row\.col\.kind::(?:mxf8f6f4|mxf4|mxf4nvf4)\.block_scale"
    rf"\.scale_vec::(?P<blocks>[124])X\.f32\.{_ELEMENTS}\.f32\.u(?P<scale_type>e8m0|e4m3)",
    WARP,
)
def _warp_multiply(
    threads: Threads,
    d: list[str],
    a: list[str],
    b: list[str],
    c: list[str],
    *scales: Any,
    k: str,
    a_type: str,
    b_type: str,
    blocks: str = "",
    scale_type: str = "",
) -> None:
    whole_groups(threads, WARP)
    _check_depth(k, a_type, b_type)
    a, b = _a_from_registers(threads, a, a_type), np.block(_fragments(threads, b, b_type))
    if scales:
        # "Block Scaling for mma.sync"; `SFALayout` and `SFBLayout` in cute/atom/mma_traits_sm120.hpp. Among the four
        # lanes of row g, a chosen pair has A's scales for rows g and g + 8, and a chosen one has B's for column g.
        a_scales, (a_byte, pair), b_scales, (b_byte, lane) = scales
        a_lanes = np.r_[0:WARP:4, 1:WARP:4] + 2 * int(pair)
        a = scaled(a, _scale_bytes(threads, a_scales, a_lanes, int(a_byte), int(blocks)), scale_type)
        b = scaled(
            b, _scale_bytes(threads, b_scales, np.r_[0:WARP:4] + int(lane), int(b_byte), int(blocks)), scale_type
        )
    _accumulate(threads, d, multiply(a, b), c)


def _scale_bytes(threads: Threads, register: str, lanes: Array, first: int, count: int) -> Array:
    return threads.words(register).view("u1").reshape(-1, WARP, 4)[:, lanes, first : first + count]


def scaled(elements: Array, codes: Array, type: str) -> Array:
    """A scale of type ue4m3 has no sign bit."""
    scales = formats.decode(codes & 0x7F if type == "e4m3" else codes, type)
    return elements * scales.repeat(elements.shape[-1] // scales.shape[-1], -1)


def multiply(a: Array, b: Array) -> Array:
    """A times B transposed. BLAS is not held to keep NaNs."""
    return np.einsum("...mk,...nk->...mn", a, b)


def tile(threads: Threads, chosen: Array, descriptor: str, rows: int, type: str, transposed: object = False) -> Array:
    """[thread, rows, K] from shared memory."""
    element_bytes = max(formats.bits(type) // 8, 1) if transposed else None
    return formats.unpack(stored_tile(threads, chosen, descriptor, rows, K_BYTES, element_bytes), type)


def stored_tile(
    threads: Threads, chosen: Array, descriptor: str, rows: int, depth: int, transposed: int | None = None
) -> Array:
    """[thread, rows, `depth` bytes], by each `chosen` thread's matrix descriptor. `transposed` is an element's size.

    "Matrix Descriptor Format" and "Strides"; `GmmaDescriptor` in cute/arch/mma_sm90_desc.hpp, and the canonical
    layouts above `make_gmma_desc` in cute/atom/mma_traits_sm90_gmma.hpp. sm_100's has the same fields.
    """
    bits = threads.read(descriptor, "u64")[chosen, None, None]
    start, leading, stride = ((bits >> shift & 0x3FFF).astype(int) << 4 for shift in (0, 16, 32))
    width = np.array([16, 128, 64, 32])[bits >> 62]  # of the swizzle, in bytes
    unknown = np.where(width == 16, bits >> 52 & 0x3FF, bits >> 49 & 0x1FFF)  # only a swizzle has a base offset
    if unknown.any() or (transposed and (width == 16).any()):
        raise KernelFaultError("the interpreter does not know this kind of descriptor")
    row, size = np.arange(rows)[:, None], transposed or 16
    if transposed:
        k, along = np.arange(depth // size), row * size
        at = start + along // width * leading + along % width + k // 8 * stride + k % 8 * width
    else:
        byte = np.arange(0, depth, size)
        at = start + row // 8 * stride + row % 8 * width + byte // width * leading + byte % width
    at ^= (at >> 7 & width // 16 - 1) << 4
    data = threads.read_shared(chosen[:, None, None], at, size)
    return data.reshape(len(chosen), rows, depth)


class _Fences:
    """`wgmma.fence` must come between a warpgroup's own use of registers and the next `wgmma` that takes them."""

    def __init__(self, threads: Threads) -> None:
        self.passed = np.zeros(threads.order.count, bool)  # since the last wait
        self.results: dict[str, Array] = {}  # what `wgmma` has left in each register

    def check(self, threads: Threads, registers: list[str]) -> None:
        unfenced = (threads.active_warps & ~self.passed).any()
        if unfenced and any(threads.registers.get(name) is not self.results.get(name, False) for name in registers):
            raise RaceError("a race on its registers, for want of wgmma.fence")


@rule(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k(?P<k>\d+)\.f32\.{_ELEMENTS}", WARPGROUP, _WGMMA)
def _warpgroup_multiply(
    threads: Threads,
    d: list[str],
    a: Registers,
    b: str,
    keep: str,
    a_sign: str,
    b_sign: str,
    *transposes: str,
    n: str,
    k: str,
    a_type: str,
    b_type: str,
) -> None:
    """Each of the four warps has 16 rows of A and of the result, laid out as for `mma`."""
    groups, n = whole_groups(threads, WARPGROUP), int(n)
    _check_depth(k, a_type, b_type)
    leaders = np.flatnonzero(groups) * WARPGROUP
    a_transposed, b_transposed = (text == "1" for text in ("0", "0", *transposes)[-2:])
    fences = threads.state(_Fences)
    fences.check(threads, [*d, *a] if isinstance(a, list) else d)
    if isinstance(a, list):
        threads.in_flight.claim(a, _WGMMA, threads.active_warps, writes=False)
        a = _a_from_registers(threads, a, a_type).reshape(len(groups), 64, -1)[groups]
    else:
        a = tile(threads, leaders, a, 64, a_type, a_transposed)
    product = np.zeros((len(groups), 64, n))
    product[groups] = multiply(a, tile(threads, leaders, b, n, b_type, b_transposed)) * int(a_sign) * int(b_sign)
    _accumulate(threads, d, product.reshape(-1, 16, n), d, threads.read(keep, "pred")[:, None])
    fences.results |= {name: threads.registers[name] for name in d}


@rule(r"wgmma\.fence\.sync\.aligned", WARPGROUP)
def _warpgroup_fence(threads: Threads) -> None:
    threads.state(_Fences).passed |= threads.active_warps


@rule(r"wgmma\.commit_group\.sync\.aligned", WARPGROUP)
def _warpgroup_commit(threads: Threads) -> None:
    threads.order.commit(_WGMMA, threads.active_warps)


@rule(r"wgmma\.wait_group\.sync\.aligned", WARPGROUP)
def _warpgroup_wait(threads: Threads, left: str) -> None:
    """A `wgmma` reads shared memory in the name of its first warp, and all four learn that it is complete."""
    threads.order.wait(_WGMMA, threads.active_warps, int(left, 0))
    threads.order.share(_WGMMA, threads.active_warps, threads.order.rank // 4 * 4)
    threads.state(_Fences).passed &= ~threads.active_warps


@rule(rf"(?P<name>ld|st)matrix\.sync\.aligned\.m8n8\.x[124]{flag('trans')}\.{SHARED}\.b16", WARP)
def _move_matrices(threads: Threads, *operands: Any, name: str, trans: str | None) -> None:
    """Lanes 8i to 8i + 7 give the rows' addresses of matrix i, which register i holds as a fragment of `mma`.

    "Warp-level matrix load instruction: ldmatrix"; cute/atom/copy_traits_sm75.hpp and copy_traits_sm90.hpp.
    """
    whole_groups(threads, WARP)
    registers, address = operands if name == "ld" else operands[::-1]
    addresses, giving = threads.address(address, "shared"), threads.active & (threads.lane < 8 * len(registers))

    def turned(matrices: Array) -> Array:
        return matrices.swapaxes(2, 3) if trans else matrices

    if name == "ld":
        matrices = turned(threads.load("shared", addresses, 16, giving).view("u2").reshape(-1, 4, 8, 8))
        words = np.ascontiguousarray(matrices).view("u4").reshape(-1, 4, WARP).swapaxes(1, 2)
        threads.write_words(registers, words.reshape(-1, 4)[:, : len(registers)])
    else:
        words = threads.words(registers + ["0"] * (4 - len(registers))).reshape(-1, WARP, 4).swapaxes(1, 2)
        matrices = turned(np.ascontiguousarray(words).view("u2").reshape(-1, 4, 8, 8))
        threads.store("shared", addresses, np.ascontiguousarray(matrices).reshape(-1, 8).view("u1"), giving)
