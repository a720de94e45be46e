"""Makes the literals of a parsed module weights, outside the IR, as those of an imported program are."""

from __future__ import annotations

import functools
import math

from scaledmm.core import views
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats.dtypes import E2M1
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LARGEST_INLINE, LiteralReader
from scaledmm.ir.program import Program, before, operands, origin, replace
from scaledmm.ir.torch_ops import family
from scaledmm.ir.torch_types import TorchTensor


def hoist_literals(program: Program) -> None:
    reader = LiteralReader(program.module)
    for index, operation in enumerate(program.operations("torch.vtensor.literal")):
        type = TorchTensor.of(operation.result.type)
        if type is None or type.dtype is None or (shape := _static_shape(type)) is None:
            continue
        if type.dtype == E2M1:
            reason = "an FP4 literal cannot hold two values an element; write it as ui8, then torch.aten.view.dtype"
            raise UnsupportedProgramError(Diagnostic(origin(operation), reason))
        if type.dtype.encoding is not None or math.prod(shape) > LARGEST_INLINE:
            elements = reader.read(operation.attributes["value"], type.dtype)
            _make_weight(program, operation, f"literal_{index}", Weight(type.dtype, shape, elements.view))
    for index, operation in enumerate(each for each in program.operations() if family(each) in views.RESHAPES):
        _fold_view(program, operation, index)


def _fold_view(program: Program, operation: mlir.Operation, index: int) -> None:
    name, type = dialect.weight_name(operands(operation)[0]), TorchTensor.of(operation.result.type)
    if name not in program.weights or type is None or type.dtype is None or (shape := _static_shape(type)) is None:
        return
    source = program.weights[name]
    viewed = Weight(type.dtype, shape, functools.partial(_view, source, type.dtype.numpy, shape))
    if viewed.nbytes == source.nbytes:
        _make_weight(program, operation, f"{name}/view_{index}", viewed)


def _view(source: Weight, storage: str, shape: tuple[int, ...]) -> Array:
    return source.load().ravel().view(storage).reshape(shape)


def _static_shape(type: TorchTensor) -> tuple[int, ...] | None:
    if type.shape is None or None in type.shape:
        return None
    return tuple(size for size in type.shape if size is not None)


def _make_weight(program: Program, operation: mlir.Operation, name: str, weight: Weight) -> None:
    program.weights[name] = weight
    with before(operation):
        replace(operation, [dialect.weight(name, operation.result.type)])
