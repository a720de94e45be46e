"""The instructions and modifiers that move values between the lanes of a wave. A row is 16 lanes."""

import numpy as np

from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import Array, Functions, KernelFaultError

_NOWHERE = -1
# The lane that each lane reads, under each of the data-parallel primitives.
_PATTERNS: Functions = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "row_shl": lambda lane, n: np.where(lane % 16 + n < 16, lane + n, _NOWHERE),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n, lane - n, _NOWHERE),
    "row_ror": lambda lane, n: lane & ~15 | lane - n & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, last: (lane & ~last) - 1,
    "wave_shl": lambda lane, _: np.where(lane < 63, lane + 1, _NOWHERE),
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: lane + 1 & 63,
    "wave_ror": lambda lane, _: lane - 1 & 63,
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
}


def _gather(waves: Waves, values: Array, source: Array) -> Array:
    return np.take_along_axis(np.broadcast_to(values, waves.shape), np.broadcast_to(source, waves.shape), 1)


def _fetch(
    waves: Waves, values: Array, source: Array, fetch_inactive: object, zero_if_invalid: object
) -> tuple[Array, Array]:
    """What each lane gets, and the lanes that then write."""
    valid = (source != _NOWHERE) & (_gather(waves, waves.active, source) | bool(fetch_inactive))
    found = np.where(valid, _gather(waves, values, source), values.dtype.type(0))
    return found, waves.active & (valid | bool(zero_if_invalid))


def from_other_lanes(waves: Waves, instruction: Instruction, values: Array) -> tuple[Array, Array | None]:
    """An instruction's first operand after its DPP modifiers, and the lanes that write, or None if it has none."""
    if "_dpp" not in instruction.text:
        return values, None
    (name,) = (name for name in _PATTERNS if instruction.modifier(name) is not None)
    source = _PATTERNS[name](waves.lane, instruction.modifier(name))
    zero_if_invalid = instruction.modifier("bound_ctrl", name == "dpp8")
    values, written = _fetch(waves, values, source, instruction.modifier("fi"), zero_if_invalid)
    rows, banks = instruction.modifier("row_mask", 15), instruction.modifier("bank_mask", 15)
    return values, written & (rows >> waves.lane // 16 & banks >> waves.lane // 4 % 4 & 1 == 1)


@rule(r"v_permlane(x?)16_b32")
def permute_rows(waves: Waves, instruction: Instruction, from_other_row: str) -> None:
    destination, values, low, high = instruction.operands
    selectors = np.where(waves.lane & 8, waves.read(high, "b32"), waves.read(low, "b32")) >> waves.lane % 8 * 4 & 15
    source = waves.lane & ~15 ^ 16 * bool(from_other_row) | selectors
    waves.write(destination, *_fetch(waves, waves.read(values, "b32"), source, *instruction.modifier("op_sel", [0, 0])))


@rule(r"v_permlane(16|32)_swap_b32")
def swap_rows(waves: Waves, instruction: Instruction, size: str) -> None:
    """The odd runs of lanes in the first register change places with the even runs in the second."""
    first, second = instruction.operands
    a, b = waves.read(first, "b32"), waves.read(second, "b32")
    odd, other = waves.lane & int(size), waves.lane ^ int(size)
    waves.write(first, np.where(odd, b[:, other], a))
    waves.write(second, np.where(odd, b, a[:, other]))


@rule(r"ds_bpermute_b32")
def permute_backward(waves: Waves, instruction: Instruction) -> None:
    destination, address, values = instruction.operands
    source = (waves.read(address, "i32") + instruction.modifier("offset", 0)) // 4 % waves.width
    waves.write(destination, *_fetch(waves, waves.read(values, "b32"), source, False, True))


@rule(r"ds_swizzle_b32")
def swizzle(waves: Waves, instruction: Instruction) -> None:
    destination, values = instruction.operands
    instruction.modifier("offset")  # the disassembler spells it in words
    pattern, lane = instruction.words[0] & 0xFFFF, waves.lane
    if pattern >> 8 == 0x80:
        source = lane & ~3 | pattern >> 2 * (lane & 3) & 3
    elif pattern < 0x8000:
        source = lane & 32 | (lane & pattern | pattern >> 5) & 31 ^ pattern >> 10
    else:
        raise KernelFaultError("the swizzle is unknown")
    waves.write(destination, *_fetch(waves, waves.read(values, "b32"), source, False, True))


@rule(r"v_read(first)?lane_b32")
def read_lane(waves: Waves, instruction: Instruction, first: str | None) -> None:
    destination, values, *lane = instruction.operands
    source = waves.active.argmax(1)[:, None] if first else waves.read(lane[0], "i32") % waves.width
    waves.write(destination, _gather(waves, waves.read(values, "b32"), source)[:, :1])


@rule(r"v_writelane_b32")
def write_lane(waves: Waves, instruction: Instruction) -> None:
    destination, value, lane = instruction.operands
    chosen = waves.lane == waves.read(lane, "i32") % waves.width
    waves.write(destination, waves.read(value, "b32"), chosen & waves.running)


@rule(r"v_mbcnt_(lo|hi)_u32_b32")
def count_lower_lanes(waves: Waves, instruction: Instruction, half: str | None) -> None:
    destination, mask, start = instruction.operands
    lower = (1 << np.clip(waves.lane - 32 * (half == "hi"), 0, 32)) - 1
    waves.write(destination, np.bitwise_count(waves.read(mask, "b32") & lower) + waves.read(start, "u32"))
