"""The matrix instructions, D = A times B transposed plus C, and where each element lies in the registers.

Lane `l` holds part of row `l % size` of A and of B, and part of column `l % size` of C and D. So a layout says, for
the lane's group `l // size` and each place in its registers, which step along K that is, or which row of D.

Sources, all AMD's own:
- "calculator" is `matrix_calculator.py` of the AMD Matrix Instruction Calculator, with the class that is named.
- "CK" is `test/mx_mfma_op/mx_mfma_op.hpp` of Composable Kernel, whose tables are tested on the hardware.

test/unit/simulator/test_amd_layouts.py holds each layout to a kernel that Triton generated.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.amd import numbers
from scaledmm.simulator.amd.assembly import Instruction, Operand
from scaledmm.simulator.amd.conversions import narrow_format
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import Array, KernelFaultError


@dataclass(frozen=True)
class Layout:
    index: Callable  # of the group, the place, the number of groups and the number of places
    source: str


def _runs(length: int) -> Callable[..., Array]:
    """The groups take turns, each with a run of this length."""
    return lambda group, place, groups, places: (place // length * groups + group) * length + place % length


def _one_run(group: Array, place: Array, groups: int, places: int) -> Array:
    return group * places + place


LAYOUTS = {
    "mfma input": Layout(_one_run, "calculator, InstCalcGfx9; for FP4, CK's load_A_row_major"),
    "mfma f8f6f4 8-bit input": Layout(_runs(16), "CK's load_A_row_major"),
    "mfma scale": Layout(_one_run, "CK's load_mx_A_row_major"),
    "mfma result": Layout(_runs(4), "calculator, InstCalcGfx9"),
    "gfx11 input": Layout(lambda group, place, groups, places: place + 0 * group, "calculator, InstCalcGfx11"),
    "gfx11 result": Layout(_runs(1), "calculator, InstCalcGfx11"),
    "gfx12 16-bit input": Layout(_runs(4), "calculator, InstCalcGfx12"),
    "gfx12 8-bit input": Layout(_one_run, "calculator, InstCalcGfx12"),
    "gfx12 result": Layout(_one_run, "calculator, InstCalcGfx12"),
}
_F8F6F4 = {0: "fp8", 1: "bf8", 4: "fp4"}
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}


def _indices(waves: Waves, layout: str, size: int, places: int) -> tuple[Array, Array]:
    lane = waves.lane[:, None]
    return lane % size, LAYOUTS[layout].index(lane // size, np.arange(places), waves.width // size, places)


def _matrix(waves: Waves, values: Array, layout: str, size: int, depth: int) -> Array:
    """[waves, size, depth], from each lane's values."""
    rows, steps = _indices(waves, layout, size, values.shape[-1])
    matrix = np.full((waves.shape[0], size, depth), np.nan)
    matrix[:, rows, steps] = values
    return matrix


def _values(waves: Waves, operand: Operand, name: str) -> Array:
    return formats.unpack(waves.read_bytes(operand), narrow_format(waves, name))


def _accumulate(waves: Waves, instruction: Instruction, sides: list[Array], layout: str) -> None:
    """Rounds once, which no unit betters. It writes every lane, active or not."""
    (a, b), (destination, _, _, addend, *_) = sides, instruction.operands
    columns, rows = _indices(waves, layout, a.shape[1], destination.count)
    start = waves.read_bytes(addend).view(np.float32) if addend.file == "v" else waves.read(addend, "f32")[..., None]
    waves.write_bytes(destination, ((a @ b.swapaxes(1, 2))[:, rows, columns] + start).astype(np.float32), waves.running)


@rule(r"v_mfma_f32_(16|32)x\1x(\d+)_?(f32|f16|bf16|[bf][fp]8)(?:_1k|_([bf][fp]8))?")
def mfma(waves: Waves, instruction: Instruction, size: str, depth: str, a_name: str, b_name: str | None) -> None:
    sides = []
    for operand, name in zip(instruction.operands[1:3], (a_name, b_name or a_name), strict=True):
        values = _values(waves, operand, name)
        if values.shape[-1] * waves.width != int(size) * int(depth):
            raise KernelFaultError("an MFMA of several blocks is unknown")
        if waves.arch == "gfx90a":  # as PyTorch's "Numerical accuracy" says of the MI200
            values = numbers.flushed(values, _SMALLEST_NORMAL.get(name, 0))
        sides.append(_matrix(waves, values, "mfma input", int(size), int(depth)))
    _accumulate(waves, instruction, sides, "mfma result")


@rule(r"v_mfma_(?:scale_)?f32_(16|32)x\1x(\d+)_f8f6f4")
def block_scaled_mfma(waves: Waves, instruction: Instruction, size: str, depth: str) -> None:
    _, a, b, _, *scales = instruction.operands
    size, depth, sides = int(size), int(depth), []
    for n, (operand, selector) in enumerate(((a, "cbsz"), (b, "blgp"))):
        name = _F8F6F4[instruction.modifier(selector, 0)]
        values = _values(waves, operand, name)[..., :32]
        matrix = _matrix(waves, values, "mfma input" if name == "fp4" else "mfma f8f6f4 8-bit input", size, depth)
        if scales:
            byte = instruction.modifier("op_sel", [0, 0])[n] + 2 * instruction.modifier("op_sel_hi", [0, 0])[n]
            factors = formats.decode(waves.read(scales[n], "b32") >> 8 * byte, "e8m0")[..., None]
            matrix *= _matrix(waves, factors, "mfma scale", size, depth // 32).repeat(32, -1)
        sides.append(matrix)
    _accumulate(waves, instruction, sides, "mfma result")


@rule(r"v_wmma_f32_16x16x16_(f16|bf16|[bf][fp]8)(?:_([bf][fp]8))?")
def wmma(waves: Waves, instruction: Instruction, a_name: str, b_name: str | None) -> None:
    generation, sides = waves.arch[:5], []
    for operand, name in zip(instruction.operands[1:3], (a_name, b_name or a_name), strict=True):
        data = waves.read_bytes(operand)[waves.running[:, 0]]
        if generation == "gfx11" and (data[:, :16] != data[:, 16:]).any():
            raise KernelFaultError("both halves of a wave must hold the same operands")
        layout = "gfx11 input" if generation == "gfx11" else f"gfx12 {8 if b_name else 16}-bit input"
        sides.append(_matrix(waves, _values(waves, operand, name), layout, 16, 16))
    _accumulate(waves, instruction, sides, f"{generation} result")
