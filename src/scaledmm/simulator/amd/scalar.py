"""The scalar unit's integer instructions, and what each leaves in the condition code."""

import numpy as np

from scaledmm.simulator.amd import numbers
from scaledmm.simulator.amd.assembly import Instruction, Operand
from scaledmm.simulator.amd.numbers import shift_left, shift_right, wide
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import TYPES, Waves
from scaledmm.simulator.memory import Array, Functions

_LOGIC: Functions = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
}
_SETS_IF_NONZERO: Functions = _LOGIC | {
    "not": np.invert,
    "lshl": shift_left,
    "lshr": shift_right,
    "ashr": shift_right,
    "bfe": lambda a, field: numbers.bit_field(a, field & numbers.width(a) - 1, field >> 16 & 127),
    "abs": np.abs,
    "absdiff": lambda a, b: np.abs(a - b),
    "bcnt0_i32": lambda a: np.bitwise_count(~a),
    "bcnt1_i32": np.bitwise_count,
}
_LEAVES_CONDITION: Functions = {
    "mov": lambda a: a,
    "mul": np.multiply,
    "mul_hi": numbers.high_product,
    "brev": numbers.reversed_bits,
    "bfm": lambda count, first: shift_left(shift_left(np.ones_like(count), count) - 1, first),
    "clz": numbers.leading_zeros,
    "ctz": numbers.trailing_zeros,
    "flbit": lambda a: numbers.leading_zeros((a ^ a >> 31).view(np.uint32)),
    "cls": lambda a: numbers.leading_zeros((a ^ a >> 31).view(np.uint32)),
}


def _sources(waves: Waves, instruction: Instruction, type: str) -> list[Array]:
    return [waves.read(operand, type) for operand in instruction.operands[1:]]


def _immediate(operand: Operand, type: str) -> Array:
    """The 16 bits in the instruction itself."""
    return np.full((1, 1), operand.value % 2**16, np.uint16).view(f"{type[0]}2").astype(TYPES[type])


@rule(rf"s_({'|'.join(_SETS_IF_NONZERO | _LEAVES_CONDITION)})_([bui](?:32|64))")
def operate(waves: Waves, instruction: Instruction, name: str, type: str) -> None:
    function = _SETS_IF_NONZERO.get(name) or _LEAVES_CONDITION[name]
    result = function(*_sources(waves, instruction, type)).astype(TYPES[type])
    waves.write(instruction.operands[0], result)
    if name in _SETS_IF_NONZERO:
        waves.set_scc(result != 0)


def _write_sum(waves: Waves, instruction: Instruction, exact: Array, type: str) -> None:
    """The condition code is the carry, or the overflow of a signed type."""
    result = exact.astype(TYPES[type])
    waves.write(instruction.operands[0], result)
    waves.set_scc(result != exact)


@rule(r"s_(?:lshl([1-4])_)?(add|sub)([cb]?)_([ui]32)")
def add(waves: Waves, instruction: Instruction, shift: str | None, operation: str, carries: str, type: str) -> None:
    a, b = map(wide, _sources(waves, instruction, type))
    a, b = a << int(shift or 0), b + waves.scc if carries else b
    _write_sum(waves, instruction, a + b if operation == "add" else a - b, type)


@rule(r"s_(add|sub)_u64")
def add_wide(waves: Waves, instruction: Instruction, operation: str) -> None:
    a, b = _sources(waves, instruction, "u64")
    waves.write(instruction.operands[0], a + b if operation == "add" else a - b)


@rule(r"s_(mov|cmov|add|mul)k_i32")
def operate_with_immediate(waves: Waves, instruction: Instruction, name: str) -> None:
    destination, immediate = instruction.operands
    a, b = waves.read(destination, "i32"), _immediate(immediate, "i32")
    if name == "add":
        _write_sum(waves, instruction, wide(a) + b, "i32")
    else:
        waves.write(destination, {"mov": b, "cmov": np.where(waves.scc, b, a), "mul": a * b}[name])


@rule(r"s_(min|max)_([ui]32)")
def extreme(waves: Waves, instruction: Instruction, name: str, type: str) -> None:
    a, b = _sources(waves, instruction, type)
    waves.set_scc(a < b if name == "min" else a >= b)
    waves.write(instruction.operands[0], np.where(waves.scc, a, b))


@rule(r"s_c(select|mov)_(b32|b64)")
def select(waves: Waves, instruction: Instruction, name: str, type: str) -> None:
    destination = instruction.operands[0]
    chosen, other, *_ = *_sources(waves, instruction, type), waves.read(destination, type)
    waves.write(destination, np.where(waves.scc, chosen, other))


@rule(r"s_sext_i32_i(8|16)")
def sign_extend(waves: Waves, instruction: Instruction, size: str) -> None:
    spare = 32 - int(size)
    waves.write(instruction.operands[0], _sources(waves, instruction, "i32")[0] << spare >> spare)


@rule(r"s_pack_([lh])([lh])_b32_b16")
def pack(waves: Waves, instruction: Instruction, *halves: str) -> None:
    values = _sources(waves, instruction, "b32")
    low, high = (value >> 16 if half == "h" else value & 0xFFFF for value, half in zip(values, halves, strict=True))
    waves.write(instruction.operands[0], low | high << 16)


@rule(r"s_bitset([01])_(b32|b64)")
def set_bit(waves: Waves, instruction: Instruction, value: str, type: str) -> None:
    old, place = (waves.read(operand, type) for operand in instruction.operands)
    bit = shift_left(np.ones_like(old), place)
    waves.write(instruction.operands[0], old | bit if value == "1" else old & ~bit)


@rule(r"s_bitcmp([01])_(b32|b64)")
def test_bit(waves: Waves, instruction: Instruction, value: str, type: str) -> None:
    waves.set_scc(shift_right(*(waves.read(operand, type) for operand in instruction.operands)) & 1 == int(value))


@rule(rf"s_cmp(k?)_({'|'.join(numbers.COMPARISONS)})_([uif]\d\d)")
def compare(waves: Waves, instruction: Instruction, immediate: str, relation: str, type: str) -> None:
    a, b = instruction.operands
    b = _immediate(b, type) if immediate else waves.read(b, type)
    waves.set_scc(numbers.COMPARISONS[relation](waves.read(a, type), b))


@rule(rf"s_({'|'.join(_LOGIC)})_saveexec_(b32|b64)")
def save_exec(waves: Waves, instruction: Instruction, name: str, type: str) -> None:
    old = waves.read(waves.exec_register, type)
    new = _LOGIC[name](*_sources(waves, instruction, type), old)
    waves.write(instruction.operands[0], old)
    waves.write(waves.exec_register, new)
    waves.set_scc(new != 0)
