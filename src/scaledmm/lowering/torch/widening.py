"""Operations on small types compute in 32 bits, between casts.

That is what eager does with bfloat16 and float16: each operation rounds once. IREE would round inside the operation,
sum in 16 bits, or not round between two operations at all. It also takes uint8 for int8 in many places.
"""

from __future__ import annotations

import functools

from scaledmm.formats.dtypes import BF16, E8M0, F16, F32, FP8, I32, U8
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import before, operands, producer, results
from scaledmm.ir.torch_ops import LIST, dtype_of, tensor_operands
from scaledmm.ir.values import Value, emit
from scaledmm.lowering.torch.casts import cast
from scaledmm.lowering.torch.moves import only_moves
from scaledmm.lowering.torch.pointwise import retype

WIDER = dict.fromkeys((BF16, F16, *FP8, E8M0), F32) | {U8: I32}


def widen(operation: mlir.Operation) -> None:
    """For an operation that is left to the toolchain."""
    values = (*tensor_operands(operation), *results(operation))
    if any(dtype_of(value) in WIDER for value in values) and not only_moves(operation):
        with before(operation):
            for index, operand in enumerate(operands(operation)):
                operation.operands[index] = _widened(operand).raw
        for result in results(operation):
            if (dtype := dtype_of(result)) in WIDER:
                retype(result, WIDER[dtype], functools.partial(cast, new=dtype))


def _widened(value: Value) -> Value:
    built = producer(value, LIST)
    if built is not None and any(dtype_of(item) in WIDER for item in operands(built)):
        return emit(LIST, [_widened(item) for item in operands(built)], value.raw.type)
    dtype = dtype_of(value)
    return cast(value, WIDER[dtype]) if dtype in WIDER else value
