"""Finds the operations that quantise, where a subnormal that a GPU flushes, or a fused step, would change a byte.

A block of subnormals has a scale and codes like any other. Arithmetic that keeps them is several times as long,
so the rest of a model does without it.
"""

from __future__ import annotations

from scaledmm.core import views
from scaledmm.formats import dtypes
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import CASTS, VIEW, dtype_of, family, tensor_operands
from scaledmm.ir.values import Value
from scaledmm.lowering.torch.elementwise import KEEPS_SUBNORMALS, formula_of
from scaledmm.lowering.torch.moves import only_moves
from scaledmm.lowering.torch.reductions import EXTREMES

# A quantiser holds none of these, so the search ends at one.
_ACTIVATIONS = frozenset(("exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "sqrt", "rsqrt", "relu"))


def mark_quantisation(program: Program) -> None:
    """Marks what leads to a byte or to a float's bits, back to the tensor whose largest magnitudes are taken."""
    measured = {_origin(operands(op)[0]).raw for op in program.operations("torch.aten.abs") if _is_reduced(op)}
    pending = [operation for operation in program.operations(*CASTS, VIEW) if _takes_bits(operation)]
    while pending:
        operation = pending.pop()
        if KEEPS_SUBNORMALS not in operation.attributes:
            operation.attributes[KEEPS_SUBNORMALS] = mlir.UnitAttr.get()
            sources = (producer(value) for value in tensor_operands(operation) if value.raw not in measured)
            pending += [source for source in sources if source is not None and _is_simple(source)]


def _takes_bits(cast: mlir.Operation) -> bool:
    old, new = dtype_of(operands(cast)[0]), dtype_of(Value(cast.result))
    return old in dtypes.HIGH_PRECISION and new is not None and (cast.name == VIEW or new.storage == "i8")


def _is_simple(operation: mlir.Operation) -> bool:
    known = family(operation) in EXTREMES or operation.name in CASTS or only_moves(operation)
    return known or (formula_of(operation) is not None and family(operation) not in _ACTIVATIONS)


def _is_reduced(operation: mlir.Operation) -> bool:
    return any(family(use.owner.operation) in EXTREMES for use in operation.result.uses)


def _origin(value: Value) -> Value:
    source = producer(value)
    if source is not None and (source.name in CASTS or family(source) in views.SAME_ORDER):
        return _origin(operands(source)[0])
    return value
