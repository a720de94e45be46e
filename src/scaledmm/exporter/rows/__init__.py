"""TOSA for those rows of the table of ops that torch-mlir fails on, or computes differently from eager."""

from __future__ import annotations

import contextlib

from scaledmm.exporter.bridge import replace_by_tosa
from scaledmm.exporter.rows import division, elementwise, indexing, shapes
from scaledmm.exporter.rows.operands import Declined, Rule
from scaledmm.formats import dtypes
from scaledmm.ir.program import Program, before, results
from scaledmm.ir.torch_ops import dtype_of, family, name_of, tensor_operands

_RULES: dict[str, Rule] = {**elementwise.RULES, **indexing.RULES, **shapes.RULES}  # by family


def convert(program: Program) -> None:
    """An op that its rule declines is left to torch-mlir."""
    division.mark_exact(program)
    for operation in program.operations():
        rule = _RULES.get(family(operation)) if name_of(operation) != "aten.view.dtype" else None
        made = results(operation)
        if rule is None or len(made) != 1 or dtype_of(made[0]) is None:
            continue
        if any(dtype_of(value) == dtypes.F64 for value in (*made, *tensor_operands(operation))):
            continue
        with before(operation), contextlib.suppress(Declined):
            replace_by_tosa(operation, rule(operation))
