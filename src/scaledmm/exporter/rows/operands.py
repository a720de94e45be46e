"""A Torch op's operands as TOSA's sizes, or as tensors of the type and the rank that it computes in."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from scaledmm.exporter.bridge import to_tosa
from scaledmm.exporter.rows import division, layout, powers
from scaledmm.exporter.rows.casts import converted
from scaledmm.exporter.rows.extents import Size, is_natural, larger, size_of, smaller
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BOOL, F32, F64, I8, I16, I32, I64, U8, DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_ops import dtype_of, integer, literal, name_of, shape_of
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.lowering.torch.pointwise import axis_of, type_of

# Gives the op's results, which may differ from their types by axes of size 1, or raises Declined.
Rule = Callable[[mlir.Operation], Value | Sequence[Value]]
_TYPES = (BOOL, U8, I8, I16, I32, I64, *dtypes.HIGH_PRECISION, *tosa.ORDINARY_FP8)


class Declined(Exception):
    """Its text, if it has one, is the reason."""


def result_of(operation: mlir.Operation) -> tuple[Shape, DType]:
    result = Value(operation.results[0])
    return shape_of(result), known_type(result)


def known_type(value: Value) -> DType:
    if (dtype := dtype_of(value)) is None or dtype not in _TYPES:
        raise Declined(f"on {dtype or value.raw.type}")
    return dtype


def number(value: Value) -> int | float:
    if (known := literal(value)) is None:
        raise Declined("with an argument that is not constant")
    return known


def static(shape: Shape) -> list[int]:
    if None in shape:
        raise Declined("with dynamic sizes")
    return [size or 0 for size in shape]


def axis(dim: Value, x: Value) -> int:
    number(dim)
    return axis_of(dim, x)


def operand(value: Value, operation: mlir.Operation, dtype: DType, rank: int) -> Value:
    """A tensor or a number, with axes of size 1 in front."""
    if (known := literal(value)) is not None:
        return constant(known, dtype, rank)
    if dtype_of(value) is None:
        x, source = _scalar(value), F32 if type_of(value) == F64 else type_of(value)
    else:
        x, source = to_tosa(value, operation), known_type(value)
    return converted(layout.with_rank(x, rank), source, dtype)


_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    **{f"aten.{name}.int": getattr(operator, name) for name in ("add", "sub", "mul")},
    "aten.floordiv.int": lambda x, y: _quotient(x, y),
    "aten.remainder.int": lambda x, y: x - _quotient(x, y) * y,
    "prim.max.int": larger,
    "prim.min.int": smaller,
}
_ON_NUMBERS: dict[str, Callable[..., Numbers]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "gt", "ge", "__and__", "__or__")},
    "le": lambda x, y: y >= x,
    "eq": Numbers.eq,
    "ne": lambda x, y: ~x.eq(y),
    "max": Numbers.max,
    "min": Numbers.min,
    "__not__": operator.invert,
    "floordiv": lambda x, y: division.floored_quotient(x, y, I64),
    "remainder": division.floored_remainder,
    "div": division.exactly,
    "sqrt": powers.sqrt,
    "pow": powers.power,
}
_CONVERSIONS = ("item", "_local_scalar_dense", "Int", "Float", "Bool")


def size(value: Value) -> Size:
    """A Torch integer that follows from the sizes of tensors."""
    if (known := integer(value)) is not None:
        return known
    source = producer(value)
    name, given = ("", []) if source is None else (name_of(source), operands(source))
    if name in ("aten.size.int", "aten.sym_size.int"):
        return size_of(to_tosa(given[0], source), axis(given[1], given[0]))
    if name in _ON_SIZES:
        return _ON_SIZES[name](*map(size, given))
    if name in ("aten.floor.float", "aten.ceil.float") and (ratio := producer(given[0], "torch.aten.div.float")):
        sign, (x, y) = 1 if "floor" in name else -1, map(_whole, operands(ratio))
        return sign * _quotient(sign * x, y)
    raise Declined("with a size that does not follow from the inputs' sizes by integer arithmetic")


def _whole(value: Value) -> Size:
    """A Torch float that holds a size."""
    if (known := literal(value)) is not None and known % 1 == 0:
        return int(known)
    source = producer(value)
    return size(operands(source)[0] if source is not None and name_of(source) == "aten.Float.int" else value)


def _quotient(x: Size, y: Size) -> Size:
    if y == 0 or not (is_natural(y) or is_natural(-y)):
        raise Declined("with a size that is divided by a number of unknown sign")
    return x // y if is_natural(y) else -x // -y


def _scalar(value: Value) -> Value:
    """A Torch number as a 0-d tensor. TOSA has no float64, so nothing may depend on the last places of a float."""
    dtype, source = F32 if type_of(value) == F64 else type_of(value), producer(value)
    if (known := literal(value)) is not None:
        return constant(known, dtype, 0)
    if source is None:
        raise Declined("with a Python number that is an input")
    name, given = name_of(source).rpartition("aten.")[2].removeprefix("prim.").partition(".")[0], operands(source)
    if name in ("size", "sym_size", "floor", "ceil"):
        return layout.counted(size(value), 0).to(I64).value
    if name in _CONVERSIONS and dtype_of(given[0]):
        return layout.reshaped(operand(given[0], source, dtype, len(shape_of(given[0]))), [])
    is_delicate = dtype != F32 or division.EXACT in source.attributes
    if name not in (*_CONVERSIONS, *_ON_NUMBERS) or (is_delicate and F64 in map(type_of, given)):
        raise Declined(f"with a number from {name_of(source)}, which TOSA cannot compute as Python does")
    if name in _CONVERSIONS:
        return operand(given[0], source, dtype, 0)
    return _ON_NUMBERS[name](*(Numbers(_scalar(each)) for each in given)).value


def constant(value: float, dtype: DType, rank: int, shape: Shape = ()) -> Value:
    """Of one element, unless it has a `shape`."""
    return tosa.const(bool(value) if dtype == BOOL else value, tensor(shape or (1,) * rank, tosa.element(dtype)))
