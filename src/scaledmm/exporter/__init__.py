"""A module of pure TOSA, for other people's back ends."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.exporter import functions, validation, whole
from scaledmm.importer.tosa import describe_tosa_calls
from scaledmm.ir import dialect, tosa
from scaledmm.ir.program import Program, origin
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul

_FIRST_LINE = "TOSA written by scaledmm. It is in generic form, which every build of MLIR reads alike."


def emit_tosa(program: Program, matmuls_only: bool, successor: bool) -> str:
    """The text of a program whose calls are described. `program` is used up.

    `matmuls_only` gives a function for each distinct matmul instead, and `successor` builds on `tosa.matmul_t`.
    """
    is_tosa = bool(tosa.operations(program))
    if matmuls_only:
        describe_tosa_calls(program)
        return _text(*functions.of_matmuls(_layers_by_matmul(program), successor))
    if is_tosa and successor:
        raise UnsupportedProgramError(f"the source is TOSA, whose ops are not rewritten; {validation.SUGGESTION}")
    return _text(*whole.convert(program, successor))


def _layers_by_matmul(program: Program) -> dict[Matmul | GroupedMatmul, list[str]]:
    found: dict[Matmul | GroupedMatmul, list[str]] = {}
    for operation in program.operations(*whole.OPS):
        matmul, layer = dialect.description_of(operation), origin(operation).layer
        if not matmul.is_empty:
            layer = layer if matmul.piece == matmul else f"each piece of K in {layer or 'a call'}"
            found.setdefault(functions.without_constants(matmul.piece), []).append(layer)
    if not found:
        raise InputError("the program has no scaled matmul to write, other than empty ones")
    return found


def _text(program: Program, notes: Sequence[str]) -> str:
    validation.attach_target_and_validate(program)
    lines = "\n".join([_FIRST_LINE, "", *notes, ""]).splitlines()
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + program.text(generic=True)
