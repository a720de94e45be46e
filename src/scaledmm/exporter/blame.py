"""Keeps each Torch op's name in its location, so that a fault in the TOSA made from it names the user's op."""

from __future__ import annotations

import dataclasses

from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir.program import Program, location, origin
from scaledmm.ir.torch_ops import name_of

_SEPARATOR = " # "


def mark(program: Program) -> None:
    for operation in program.operations():
        if operation.name.startswith(("torch.aten.", "torch.prims.", "torch.operator")):
            where = origin(operation)
            marked = f"{where.layer}{_SEPARATOR}{name_of(operation)}"
            operation.location = location(dataclasses.replace(where, layer=marked))


def unmarked(where: Origin) -> tuple[Origin, str]:
    """The origin as it was, and the name of the op; empty if there was no mark."""
    layer, separator, name = where.layer.rpartition(_SEPARATOR)
    return (dataclasses.replace(where, layer=layer), name) if separator else (where, "")


def by_op(*faults: Diagnostic) -> list[Diagnostic]:
    """Each op of the user's is named once, at the first place that has it."""
    found: dict[str, Diagnostic] = {}
    for index, fault in enumerate(faults):
        where, name = unmarked(fault.origin)
        message = f"{name} has no TOSA here{fault.message and f' ({fault.message})'}" if name else fault.message
        found.setdefault(name or str(index), Diagnostic(where, message))
    return list(dict.fromkeys(found.values()))
