"""The words that tell a reader of the module what to pass for each argument."""

from __future__ import annotations

import re

from scaledmm.formats.layouts import PLAIN
from scaledmm.formats.operands import Operand
from scaledmm.ir import tosa
from scaledmm.ir.program import Program
from scaledmm.ir.types import Type
from scaledmm.ir.values import attribute
from scaledmm.kernels.tosa import interface
from scaledmm.kernels.tosa.grouped import Key, OfGroup
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role

CHANGED = "CHANGED"  # marks an input that the caller must convert
_NOTES = "scaledmm.notes"  # of the module, until it is written
_NO_RESOURCES = re.compile(r"\{-#\s*#-\}\s*$")  # printed for those whose data MLIR was not given
_FIRST_LINE = "TOSA written by scaledmm. As text it has the generic form, which every build of MLIR reads alike."


def attach(program: Program, notes: list[str]) -> None:
    """Before those that it has."""
    attributes = program.module.operation.attributes
    attributes[_NOTES] = attribute([*notes, *attributes.get(_NOTES, [])])


def text_with_notes(program: Program) -> str:
    """The notes leave the module, and become comments at its top."""
    attributes = program.module.operation.attributes
    lines = "\n".join([_FIRST_LINE, "", *(note.value for note in attributes[_NOTES]), ""]).splitlines()
    del attributes[_NOTES]
    text = _NO_RESOURCES.sub("", program.text(generic=True))
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + text


def note_on(matmul: Matmul | GroupedMatmul, key: Key, type: Type) -> str:
    if isinstance(matmul, Matmul):
        return _argument_note(matmul, Role(str(key)), type)
    if isinstance(key, OfGroup):
        return f"{_argument_note(matmul.matmul, key.role, type)}, of group {key.group} alone"
    if isinstance(key, Role):
        return _argument_note(matmul.matmul, key, type).replace(
            "unswizzled", "each group's rows unswizzled on their own"
        )
    return "the end of each group" if key == OFFSETS else "the numbers from 0 to M - 1"


def _argument_note(matmul: Matmul, role: Role, type: Type) -> str:
    """What an argument of the TOSA is, and how it differs from the one that PyTorch's op takes."""
    inner = interface.expressible(matmul)
    operand, wanted = matmul.operand(role), inner.operand(role)
    side, rows = ("A", "M") if role.of_a else ("B", "N")
    if role is Role.BIAS:
        return "the bias"
    if role in (Role.A_GLOBAL, Role.B_GLOBAL):
        return f"the global scale of {side}"
    if role in (Role.A_SCALE, Role.B_SCALE):
        return ", ".join([f"the scales of {side}", *_scale_changes(operand, wanted, rows, matmul.k, inner.k)])
    parts = [f"{side} as [1, {rows}, K]"]
    if wanted.element.group > 1:
        parts.append("one FP4 value an element (a byte's low nibble first)")
    if operand.element != wanted.element:
        parts.append(f"converted from {operand.element}")
    if inner.k != matmul.k:
        parts.append(f"K padded with zeros from {matmul.k}")
    if tosa.block_element(type) and interface.is_mx(wanted):
        parts += ["with its scales", *_scale_changes(operand, wanted, rows, matmul.k, inner.k)]
    elif tosa.block_element(type):
        parts.append("with E8M0 scales that are all 1")
    return ", ".join(parts)


def _scale_changes(operand: Operand, wanted: Operand, rows: str, k: int, padded_k: int) -> list[str]:
    scale, plain = operand.scale, wanted.scale
    assert scale is not None and plain is not None
    changes = {
        f"as [1, {rows}, blocks along K]": plain.block_rows,
        f"unswizzled from the layout {scale.layout.name}": scale.layout != PLAIN,
        "repeated for each row of a block": scale.block_rows != plain.block_rows,
        f"converted from {scale.dtype}": scale.dtype != plain.dtype,
        "zero for the block of padding": scale.grid(1, k)[1] != plain.grid(1, padded_k)[1],
    }
    return [text for text, applies in changes.items() if applies]
