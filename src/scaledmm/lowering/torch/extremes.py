"""Maxima and minima of floats, taken over integers that are ordered like them.

IREE's own flush subnormals, and pass over a NaN when they look for an index.
"""

from __future__ import annotations

from scaledmm.core import dtypes
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, results
from scaledmm.ir.torch_ops import dtype_of, family, shape_of, tensor_operands
from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs, exact
from scaledmm.lowering.torch.elementwise import KEEPS_SUBNORMALS
from scaledmm.lowering.torch.pointwise import pointwise, retype

# The key of NaN, which always wins.
EXTREMES = dict.fromkeys(("max", "amax", "argmax"), exact.MAGNITUDE) | dict.fromkeys(
    ("min", "amin", "argmin"), -exact.MAGNITUDE
)


def lower_extremes(program: Program) -> None:
    for operation in program.operations():
        if family(operation) in EXTREMES and [
            dtype_of(x) in dtypes.HIGH_PRECISION for x in tensor_operands(operation)
        ] == [True]:
            gives_index = dtype_of(results(operation)[-1]) == dtypes.I64
            if gives_index or KEEPS_SUBNORMALS in operation.attributes:
                _reduce_keys(operation, EXTREMES[family(operation)])


def _reduce_keys(operation: mlir.Operation, nan_key: int) -> None:
    source, dtype = operands(operation)[0], dtype_of(operands(operation)[0])
    assert dtype is not None

    def key(element: Value) -> Value:
        number = codecs.decode(element, dtype)
        size = exact.magnitude(number)
        return select(exact.is_nan(number), nan_key, select(number.bitcast(I32) < 0, 0 - size, size))

    def number(key: Value) -> Value:
        return codecs.encode(select(key < 0, 0 - key | exact.SIGN, key).bitcast(F32), dtype)

    with before(operation):
        operation.operands[0] = pointwise([source], shape_of(source), dtypes.I32, key).raw
    if dtype_of(extreme := results(operation)[0]) == dtype:
        retype(extreme, dtypes.I32, lambda keys: pointwise([keys], shape_of(keys), dtype, number))
