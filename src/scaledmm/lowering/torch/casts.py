"""Conversions and `view(dtype)`, on the bits.

IREE rounds some values wrongly on the way to FP8, decodes NaN as a number, drops a round trip through 16 bits, extends
uint8 with a sign, and crashes on a view of a 0-d tensor.
"""

from __future__ import annotations

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.torch_ops import shape_of, tensor_type
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import F32, I32, I64, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs, exact
from scaledmm.lowering.torch.pointwise import pointwise, type_of


def lower_cast(operation: mlir.Operation, source: Value, *_: Value) -> Value:
    result = Value(operation.result)
    return cast(source, type_of(result), shape_of(result))


def convert(element: Value, old: DType, new: DType) -> Value:
    """One stored element as another type, as eager converts it."""
    storage = Type(new.storage)
    if old == new:
        return element
    if old.encoding is None:
        signed = old not in (dtypes.BOOL, dtypes.U8)
        if new == dtypes.BOOL:
            return element.ne(0)
        if new.encoding is None or new == dtypes.F64:
            return element.to(storage, signed)
        return codecs.encode(element.to(F32, signed), new)
    number = element if old == dtypes.F64 else codecs.decode(element, old)
    if new == dtypes.BOOL:
        return number.ne(0.0) if old == dtypes.F64 else ~exact.is_zero(number)
    if new.encoding is None:
        return _whole(number, I64 if new == dtypes.I64 else I32).to(storage)
    return number.to(storage) if new == dtypes.F64 else codecs.encode(number.to(F32), new)


def _whole(number: Value, integer: Type) -> Value:
    """NaN and what is out of range give the least integer, as on x86. LLVM would assume that they never occur."""
    limit = 2.0 ** (integer.bits - 1)
    fits = (number >= -limit) & (number < limit)
    return select(fits, number, -limit).to(integer, signed=True)


def cast(source: Value, new: DType, shape: Shape | None = None) -> Value:
    """Of a Torch tensor. `shape` may know other sizes than its type does."""
    old, shape = type_of(source), shape_of(source) if shape is None else shape
    if old == new and shape == shape_of(source):
        return source
    return pointwise([source], shape, new, lambda element: convert(element, old, new))


def lower_view(operation: mlir.Operation, source: Value, _: Value) -> Value:
    result = Value(operation.result)
    old, new, shape = type_of(source), type_of(result), shape_of(result)
    narrow, wide = Type(old.storage), Type(new.storage)
    if narrow == wide and shape == shape_of(source):
        return from_builtin(to_builtin(source), tensor_type(shape, new))
    if _bits(old) == _bits(new):
        return pointwise([source], shape, new, lambda element: _from_bits(_to_bits(element), new))
    regrouped = (_split if _bits(old) > _bits(new) else _merged)(to_builtin(source), old, new)
    return from_builtin(tensors.cast(regrouped, Type(new.storage, shape, "tensor")), tensor_type(shape, new))


def _split(source: Value, old: DType, new: DType) -> Value:
    *outer, last = tensors.sizes(source)
    parts = _bits(old) // _bits(new)

    def part(*index: Value) -> Value:
        whole = _to_bits(tensors.extract(source, *index[:-1], index[-1] // parts))
        return _from_bits(whole >> (index[-1] % parts * _bits(new)).to(whole.type), new)

    return tensors.generate([*outer, last * parts], Type(new.storage), part)


def _merged(source: Value, old: DType, new: DType) -> Value:
    *outer, last = tensors.sizes(source)
    parts, integer = _bits(new) // _bits(old), Type(f"i{_bits(new)}")

    def whole(*index: Value) -> Value:
        first, *rest = (
            _to_bits(tensors.extract(source, *index[:-1], index[-1] * parts + i)).to(integer) << i * _bits(old)
            for i in range(parts)
        )
        return _from_bits(sum(rest, first), new)

    return tensors.generate([*outer, last // parts], Type(new.storage), whole)


def _bits(dtype: DType) -> int:
    return max(Type(dtype.storage).bits, 8)


def _to_bits(element: Value) -> Value:
    integer = Type(f"i{max(element.type.bits, 8)}")
    return element.bitcast(integer) if element.type.is_float else element.to(integer)


def _from_bits(bits: Value, dtype: DType) -> Value:
    storage = Type(dtype.storage)
    return bits.to(Type(f"i{storage.bits}")).bitcast(storage)
