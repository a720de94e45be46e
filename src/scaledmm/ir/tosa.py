"""A builder for TOSA operations, and the ways in which TOSA spells scaledmm's element types."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from scaledmm.errors import Diagnostic, InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, is_used, operands, origin, producer
from scaledmm.ir.types import I8, I32, INDEX, Type, tensor
from scaledmm.ir.values import Value, as_value, create, emit, scalar_attribute

BLOCK = 32
MX_ELEMENTS = tuple(dtype for dtype in dtypes.BY_NAME.values() if dtype.mx_extension)
ORDINARY_FP8 = tuple(dtype for dtype in MX_ELEMENTS if dtype.extension)  # those that TOSA can cast, reshape or pad
RETYPE = "builtin.unrealized_conversion_cast"

Size = int | tuple[Value, int] | Value  # a number, an axis of a tensor, or a shape of one size

_BLOCK_SCALED = re.compile(r"!tosa\.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:(?P<element>[^,>]+).*>", re.DOTALL)
_HAS_UNIT_SCALE = 2.0**8  # the largest power of two of E4M3


def element(dtype: DType) -> Type:
    return Type(dtype.tosa)


def dtype_of(type: Type) -> DType | None:
    """The meaning of a tensor's elements. TOSA's integers are signless, and count as signed."""
    return dtypes.BY_MLIR.get(f"s{type.scalar}") or dtypes.BY_MLIR.get(type.scalar)


def block_scaled(dtype: DType) -> Type:
    """The element type that carries its own scales, which the draft specification is moving to."""
    return Type(f"!tosa.block_scaled<BLOCK_SHAPE_{BLOCK}:{dtypes.E8M0.mlir}:{element(dtype)}>")


def block_element(type: Type) -> DType | None:
    """The inverse of `block_scaled`; None for any other type."""
    match = _BLOCK_SCALED.fullmatch(type.scalar)
    return dtype_of(Type(match["element"])) if match else None


def scales_type(elements: Type) -> Type:
    *rows, k = elements.shape
    return tensor((*rows, k and k // BLOCK), element(dtypes.E8M0))


def stored_type(type: Type) -> Type:
    """The tensor that IREE sees: low-precision elements are bytes, and FP4 comes two to a byte along the last axis."""
    dtype = dtype_of(type)
    if dtype is None or type.container != "tensor" or dtype.tosa == dtype.storage:
        return type
    return tensor((*type.shape[:-1], *(k and dtype.stored_size(k) for k in type.shape[-1:])), I8)


def retyped(value: Value, type: Type) -> Value:
    """Passes between a TOSA tensor and its stored form. It stands for no work, and vanishes when TOSA is lowered."""
    return value if value.type == type else emit(RETYPE, [value], type)


def stored(value: Value) -> Value:
    return retyped(value, stored_type(value.type))


def as_result(value: Value, result: mlir.Value) -> Value:
    """The inverse of `stored`, to the type of `result`, whose static sizes each call checks."""
    type = Type.of(result.type)
    for axis, declared in enumerate(stored_type(type).shape):
        if declared is not None:
            require_equal(tensors.dim(value, axis), declared, result.owner.operation)
    return retyped(tensors.cast(value, stored_type(type)), type)


def size(value: Value, axis: int) -> Size:
    static = value.type.shape[axis]
    return (value, axis % len(value.type.shape)) if static is None else static


def _literal(values: float | Sequence[float], type: Type) -> mlir.Attribute:
    if 0 in type.shape:
        return mlir.Attribute.parse(f"dense<> : {type}")
    if isinstance(values, Sequence):
        return mlir.DenseElementsAttr.get([scalar_attribute(value, type) for value in values], type.build())
    return mlir.DenseElementsAttr.get_splat(type.build(), scalar_attribute(values, type))


def const(number: float | Sequence[float], type: Type) -> Value:
    return emit("tosa.const", [], type, values=_literal(number, type))


def shape(sizes: Sequence[Size]) -> Value:
    type = mlir.Type.parse(f"!tosa.shape<{len(sizes)}>")
    static = [item for item in sizes if isinstance(item, int)]
    if len(static) == len(sizes):
        return emit("tosa.const_shape", [], type, values=_literal(static, tensor((len(static),), INDEX)))
    if len(sizes) > 1:
        return emit("tosa.concat_shape", [shape([item]) for item in sizes], type)
    if isinstance(sizes[0], Value):
        return sizes[0]
    assert isinstance(sizes[0], tuple)
    return emit("tosa.dim", [sizes[0][0]], type, axis=scalar_attribute(sizes[0][1], I32))


def _shaped(sizes: Sequence[Size], element: Type) -> Type:
    return tensor(tuple(item if isinstance(item, int) else None for item in sizes), element)


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    type = _shaped(sizes, value.type.element)
    return value if type == value.type else emit("tosa.reshape", [value, shape(sizes)], type)


def full(sizes: Sequence[Size], number: float, dtype: DType) -> Value:
    """A constant cannot have a dynamic size, so it is tiled along such axes."""
    seed = const(number, _shaped([item if isinstance(item, int) else 1 for item in sizes], element(dtype)))
    if seed.type == (type := _shaped(sizes, element(dtype))):
        return seed
    return emit("tosa.tile", [seed, shape([1 if isinstance(item, int) else item for item in sizes])], type)


def pad_last_axis(value: Value, length: int) -> Value:
    *rows, found = value.type.shape
    if found is None or found == length:
        return value
    amounts = shape([0] * (2 * len(rows) + 1) + [length - found])
    zero = const(0, tensor((1,), value.type.element))
    return emit("tosa.pad", [value, amounts, zero], tensor((*rows, length), value.type.element))


def transposed(batches: Value) -> Value:
    count, rows, columns = batches.type.shape
    type = tensor((count, columns, rows), batches.type.element)
    return emit("tosa.transpose", [batches], type, perms=mlir.DenseI32ArrayAttr.get([0, 2, 1]))


def cast(value: Value, dtype: DType) -> Value:
    type = value.type.holding(element(dtype))
    return value if type == value.type else emit("tosa.cast", [value], type)


def clamp(value: Value, limit: float) -> Value:
    low, high = (scalar_attribute(bound, value.type) for bound in (-limit, limit))
    return emit("tosa.clamp", [value], value.type, min_val=low, max_val=high)


def broadcast_type(first: Value, *others: Value) -> Type:
    """With the first's elements."""
    axes = zip(*(value.type.shape for value in (first, *others)), strict=True)
    return tensor(tuple(next((size for size in sizes if size != 1), 1) for sizes in axes), first.type.element)


def unit_type(like: Value) -> Type:
    """Of one element, which broadcasts against `like`."""
    return tensor((1,) * len(like.type.shape), like.type.element)


def add(x: Value, y: Value) -> Value:
    return emit("tosa.add", [x, y], broadcast_type(x, y))


def mul(x: Value, y: Value) -> Value:
    return emit("tosa.mul", [x, y, const(0, tensor((1,), I8))], broadcast_type(x, y))


def matmul(a: Value, b: Value, b_is_transposed: bool) -> Value:
    """`tosa.matmul`, or `tosa.matmul_t` of a B that is [batch, N, K]. The result is float32."""
    f32 = element(dtypes.F32)
    zeros = [const(0, tensor((1,), f32 if block_element(x.type) else x.type.element)) for x in (a, b)]
    type = tensor((*a.type.shape[:2], b.type.shape[1 if b_is_transposed else 2]), f32)
    return emit("tosa.matmul_t" if b_is_transposed else "tosa.matmul", [a, b, *zeros], type)


def block_size() -> dict[str, Any]:
    return {"block_size": mlir.Attribute.parse(f"#tosa.block_size<BLOCK_SIZE_{BLOCK}>")}


def matmul_t_block_scaled(a: Value, a_scales: Value, b: Value, b_scales: Value) -> Value:
    type = tensor((*a.type.shape[:2], b.type.shape[1]), element(dtypes.F32))
    return emit("tosa.matmul_t_block_scaled", [a, a_scales, b, b_scales], type, **block_size())


def cast_from_block_scaled(elements: Value, scales: Value) -> Value:
    type = elements.type.holding(element(dtypes.F32))
    return emit("tosa.cast_from_block_scaled", [elements, scales], type, **block_size())


def cast_to_block_scaled(value: Value, dtype: DType) -> tuple[Value, Value]:
    types = [value.type.holding(element(dtype)), scales_type(value.type)]
    elements, scales = create("tosa.cast_to_block_scaled", [value], types, **block_size()).results
    return Value(elements), Value(scales)


def unit_scales(elements: Value) -> Value:
    """E8M0 scales of 1. They cannot be tiled, so a dynamic number of them comes from quantising a constant."""
    if None not in elements.type.shape:
        return const(1, scales_type(elements.type))
    sizes = [size(elements, axis) for axis in range(len(elements.type.shape))]
    return cast_to_block_scaled(full(sizes, _HAS_UNIT_SCALE, dtypes.F32), dtypes.E4M3)[1]


def are_unit_scales(scales: Value) -> bool:
    quantising = producer(scales, "tosa.cast_to_block_scaled")
    if quantising is None:
        return is_full_of(scales, 1)
    is_e4m3 = dtype_of(Type.of(quantising.results[0].type)) == dtypes.E4M3
    return is_e4m3 and is_full_of(operands(quantising)[0], _HAS_UNIT_SCALE)


def is_full_of(value: Value, number: float) -> bool:
    if (tile := producer(value, "tosa.tile")) is not None:
        return is_full_of(operands(tile)[0], number)
    literal = producer(value, "tosa.const")
    return literal is not None and literal.attributes["values"] == _literal(number, value.type)


def require_equal(found: tensors.Size, needed: tensors.Size, operation: mlir.Operation) -> None:
    """TOSA's verifier compares only static sizes, and not all of those. The others are checked on each call."""
    require_sizes(as_value(found).eq(needed) if tensors.dynamic([found, needed]) else found == needed, operation)


def require_sizes(condition: Value | bool, operation: mlir.Operation) -> None:
    fault = str(Diagnostic(origin(operation), f"the sizes of the operands of {operation.name} do not agree"))
    if isinstance(condition, Value):
        control.require(condition, fault)
    elif not condition:
        raise InputError(fault)


def flag(operation: mlir.Operation, name: str) -> bool:
    return name in operation.attributes and bool(operation.attributes[name].value)


def mode(operation: mlir.Operation, name: str) -> str:
    """The case of an enumerated attribute, such as IGNORE."""
    return re.split(r"[<>]", str(operation.attributes[name]))[1]


def operations(program: Program) -> list[mlir.Operation]:
    return [operation for operation in program.operations() if operation.name.startswith("tosa.")]


def is_dead(operation: mlir.Operation) -> bool:
    has_no_effect = len(operation.results) > 0 and not len(operation.regions)
    return has_no_effect and not any(map(is_used, operation.results))


def erase_dead(program: Program) -> None:
    for operation in reversed(program.operations()):
        if operation.name.startswith(("tosa.", RETYPE)) and is_dead(operation):
            operation.erase()
