"""The vector unit: how modifiers choose operands and shape results, and the instructions that use a lane mask."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from scaledmm.simulator.amd import lanes, numbers
from scaledmm.simulator.amd.assembly import VCC, Instruction, Operand
from scaledmm.simulator.amd.conversions import SUBWORDS
from scaledmm.simulator.amd.operations import OPERATIONS
from scaledmm.simulator.amd.rules import execute, rule
from scaledmm.simulator.amd.waves import TYPES, Waves
from scaledmm.simulator.memory import Array

_NAMES = "|".join(OPERATIONS)


def _sources(
    waves: Waves, instruction: Instruction, operands: list[Operand], types: list[str]
) -> tuple[list[Array], Array | None]:
    """The operands' values, and the lanes to write if they are not just the active ones."""
    types = types + types[-1:] * (len(operands) - len(types))
    if not instruction.has_modifiers:
        return list(map(waves.read, operands, types)), None
    halves = [*instruction.modifier("op_sel", []), 0, 0, 0]
    fields = [SUBWORDS[instruction.modifier(f"src{n}_sel", "DWORD")] for n in range(len(operands))]
    values = list(map(waves.read, operands, types, halves, fields))
    values[0], written = lanes.from_other_lanes(waves, instruction, values[0])
    return values, written


def _store(waves: Waves, instruction: Instruction, values: Array, written: Array | None) -> None:
    destination, *sources = instruction.operands
    if not instruction.has_modifiers and values.itemsize > 2:
        waves.write(destination, values)
        return
    field, rest = SUBWORDS[instruction.modifier("dst_sel", "DWORD")], instruction.modifier("dst_unused")
    halves = instruction.modifier("op_sel", [0])
    if field and rest == "UNUSED_PRESERVE":
        waves.write_field(destination, values, *field, written)
    elif field:
        assert rest == "UNUSED_PAD"
        waves.write(destination, (numbers.unsigned(values).astype(np.uint32) & 2 ** field[1] - 1) << field[0], written)
    elif values.itemsize == 2 and destination.file == "v" and _keeps_other_half(waves, instruction, sources):
        waves.write_field(destination, values, 16 * (destination.high or halves[-1]), 16, written)
    else:
        waves.write(destination, values, written)


def _keeps_other_half(waves: Waves, instruction: Instruction, sources: list[Operand]) -> bool:
    """CDNA's older 16-bit instructions clear it."""
    return waves.rdna or (len(sources) == 3 and "legacy" not in instruction.name) or instruction.modifier("op_sel")


def _compute(instruction: Instruction, function: Callable[..., Any], values: list[Array], dtype: np.dtype) -> Array:
    if not instruction.has_modifiers:
        return function(*values).astype(dtype, copy=False)
    clamp = instruction.modifier("clamp")
    if dtype.kind in "iu":
        result = numbers.saturated(function(*map(numbers.wide, values)), dtype) if clamp else function(*values)
        return result.astype(dtype)
    result, factor = function(*values).astype(dtype), instruction.modifier("mul", 1) / instruction.modifier("div", 1)
    result = result if factor == 1 else result * dtype.type(factor)
    return np.clip(np.nan_to_num(result), 0, 1) if clamp else result


# RDNA 4's scalar unit has the same floating-point instructions.
@rule(rf"v_({_NAMES})|s_(?=\w+_f(?:16|32))({_NAMES})")
def operate(waves: Waves, instruction: Instruction, name: str, scalar_name: str) -> None:
    operation, (destination, *operands) = OPERATIONS[name or scalar_name], instruction.operands
    values, written = _sources(
        waves, instruction, operands + [destination] * operation.accumulates, [*operation.sources]
    )
    _store(waves, instruction, _compute(instruction, operation.function, values, TYPES[operation.result]), written)


@rule(r"v_bitop3_(b16|b32)")
def truth_table(waves: Waves, instruction: Instruction, type: str) -> None:
    values, written = _sources(waves, instruction, instruction.operands[1:], [type])
    result, table = np.zeros(waves.shape, TYPES[type]), instruction.modifier("bitop3", 0)
    for row in range(8):
        if table >> row & 1:
            result |= functools.reduce(np.bitwise_and, (x if row & 4 >> n else ~x for n, x in enumerate(values)))
    _store(waves, instruction, result, written)


@rule(rf"v_pk_(?!mov)({_NAMES})")
def operate_on_pairs(waves: Waves, instruction: Instruction, name: str) -> None:
    operation, (destination, *operands) = OPERATIONS[name], instruction.operands
    dtype, results = TYPES[operation.result], []
    for half, (select, negate) in enumerate((("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi"))):
        high, minus = instruction.modifier(select, [half] * 3), instruction.modifier(negate, [0] * 3)
        values = [_half(waves, operand, operation.result, high[n]) for n, operand in enumerate(operands)]
        values = [-value if minus[n] else value for n, value in enumerate(values)]
        results.append(_compute(instruction, operation.function, values, dtype))
    waves.write(destination, numbers.pack(*results))


def _half(waves: Waves, operand: Operand, type: str, high: int) -> Array:
    if TYPES[type].itemsize == 2 or not high:
        return waves.read(operand, type, high)
    return waves.read(Operand(operand.file, operand.first + 1), type)


@rule(r"v_pk_mov_b32")
def move_pair(waves: Waves, instruction: Instruction) -> None:
    destination, *sources = instruction.operands
    halves = zip(sources, instruction.modifier("op_sel", [0, 0]), strict=True)
    waves.write(destination, numbers.pack(*(_half(waves, source, "b32", high) for source, high in halves)))


@rule(r"v_fma_mix(lo|hi)?_f(?:16|32)")
def mixed_multiply_add(waves: Waves, instruction: Instruction, half: str | None) -> None:
    destination, *operands = instruction.operands
    narrow, high = instruction.modifier("op_sel_hi", [0] * 3), instruction.modifier("op_sel", [0] * 3)
    values = [waves.read(operand, "f16" if narrow[n] else "f32", high[n]) for n, operand in enumerate(operands)]
    result = _compute(instruction, numbers.fused_multiply_add, values, TYPES["f32"])
    if half:
        waves.write_field(destination, result.astype(np.float16), 16 * (half == "hi"), 16)
    else:
        waves.write(destination, result)


@rule(rf"v_cmp(x?)_({'|'.join(numbers.COMPARISONS)}|class)_([uif]\d\d)")
def compare(waves: Waves, instruction: Instruction, sets_exec: str, relation: str, type: str) -> None:
    *destinations, a, b = instruction.operands
    (a, b), written = _sources(waves, instruction, [a, b], [type, "u32" if relation == "class" else type])
    holds = b >> numbers.float_class(a) & 1 == 1 if relation == "class" else numbers.COMPARISONS[relation](a, b)
    for destination in destinations + [waves.exec_register] * bool(sets_exec):
        waves.write_mask(destination, holds if written is None else holds & written)


@rule(r"v_cndmask_(b16|b32)")
def select(waves: Waves, instruction: Instruction, type: str) -> None:
    _, a, b, *mask = instruction.operands
    (a, b), written = _sources(waves, instruction, [a, b], [type])
    _store(waves, instruction, np.where(waves.read_mask(mask[0] if mask else Operand("s", VCC)), b, a), written)


@rule(r"v_(add|sub)[cb]?(rev)?_co_u32")
def add_with_carry(waves: Waves, instruction: Instruction, operation: str, reverse: str | None) -> None:
    _, carry_out, a, b, *carry_in = instruction.operands
    values, written = _sources(waves, instruction, [a, b], ["u32"])
    a, b = map(numbers.wide, values[::-1] if reverse else values)
    b = b + sum(map(waves.read_mask, carry_in))
    exact = a + b if operation == "add" else a - b
    _store(waves, instruction, _compute(instruction, lambda x: x, [exact], TYPES["u32"]), written)
    waves.write_mask(carry_out, exact >> 32 != 0)


@rule(r"v_mad_([ui])64_[ui]32")
def wide_multiply_add(waves: Waves, instruction: Instruction, sign: str) -> None:
    destination, carry_out, *operands = instruction.operands
    (a, b, c), _ = _sources(waves, instruction, operands, [f"{sign}32", f"{sign}32", f"{sign}64"])
    product = a.astype(c.dtype) * b
    total = product + c
    waves.write(destination, total)
    waves.write_mask(carry_out, total < c if sign == "u" else (product & c | (product | c) & ~total) < 0)


@rule(r"v_div_scale_(f32|f64)")
def start_division(waves: Waves, instruction: Instruction, type: str) -> None:
    """See `div_fixup`."""
    destination, scaled, value, _, _ = instruction.operands
    waves.write(destination, waves.read(value, type))
    waves.write_mask(scaled, False)


@rule(r"v_swap_(b16|b32)")
def swap(waves: Waves, instruction: Instruction, type: str) -> None:
    values = [waves.read(operand, type) for operand in instruction.operands]
    for operand, value in zip(instruction.operands, reversed(values), strict=True):
        waves.write_field(operand, value, 16 * operand.high, numbers.width(value))


@rule(r"v_dual")
def dual_issue(waves: Waves, instruction: Instruction) -> None:
    """Both halves read their operands before either writes."""
    first, second = instruction.halves
    register = first.operands[0].first
    before = waves.vectors[register]
    execute(waves, first)
    after, waves.vectors[register] = waves.vectors[register], before
    execute(waves, second)
    waves.vectors[register] = after
