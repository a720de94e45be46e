"""The TOSA of each row of the table of ops."""

from __future__ import annotations

from scaledmm.errors import Diagnostic
from scaledmm.exporter.bridge import builtin_type
from scaledmm.exporter.rows import division, elementwise, indexing, layout, products, reductions, shapes
from scaledmm.exporter.rows.extents import size_of, sizes_of
from scaledmm.exporter.rows.operands import Declined, Rule
from scaledmm.formats import dtypes
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, origin, replace, results
from scaledmm.ir.torch_ops import dtype_of, family, shape_of, tensor_operands
from scaledmm.ir.values import Value, emit

# By family.
_RULES: dict[str, Rule] = elementwise.RULES | indexing.RULES | products.RULES | reductions.RULES | shapes.RULES


def convert(program: Program) -> list[Diagnostic]:
    """Returns a fault for each op that its rule declines. An op on Python numbers is converted where it is used."""
    division.mark_exact(program)
    faults = []
    for operation in program.operations():
        rule, made = _RULES.get(family(operation)), results(operation)
        if rule is not None and made and all(map(dtype_of, made)):
            try:
                _convert(operation, rule)
            except Declined as reason:
                faults.append(Diagnostic(origin(operation), str(reason)))
    return faults


def _convert(operation: mlir.Operation, rule: Rule) -> None:
    for value in (*tensor_operands(operation), *results(operation)):
        if dtype_of(value) == dtypes.F64 or 0 in shape_of(value):
            raise Declined("on an empty tensor" if 0 in shape_of(value) else "on float64")
    with before(operation):
        made = rule(operation)
        pairs = zip([made] if isinstance(made, Value) else made, operation.results, strict=True)
        typed = [(_shaped_as(value, result, operation), result.type) for value, result in pairs]
        replace(operation, [emit("torch_c.from_builtin_tensor", [value], type) for value, type in typed])


def _shaped_as(value: Value, result: mlir.Value, operation: mlir.Operation) -> Value:
    """The two differ in which sizes they know, or else by axes of size 1."""
    own, wanted = value.type.shape, builtin_type(result, operation).shape
    if own == wanted:
        return value
    if len(own) == len(wanted):
        sizes = [size or size_of(value, axis) for axis, size in enumerate(wanted)]
    else:
        others = iter([size for size in sizes_of(value) if size != 1])
        pairs = [(size, 1 if size == 1 else next(others, 1)) for size in wanted]
        sizes = [size or found for size, found in pairs]
    return layout.reshaped(value, sizes, wanted)
