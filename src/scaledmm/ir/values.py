"""SSA values with Python's operators, on scalars and vectors alike.

Everything is emitted at the current insertion point and location. Python numbers become constants of the other
operand's type. `<` and its kin are signed or ordered. `//`, `%` and `>>` are unsigned: they serve sizes and bits.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import I1, INDEX, Type

Number = int | float
AnyType: TypeAlias = Type | mlir.Type


def build_type(type: AnyType) -> mlir.Type:
    return type.build() if isinstance(type, Type) else type


def attribute(value: Any) -> mlir.Attribute:
    """An attribute from None (a unit), a bool, an int (i64), a float (f64), a str, a type, or a list or dict."""
    if value is None:
        return mlir.UnitAttr.get()
    if isinstance(value, bool):
        return mlir.BoolAttr.get(value)
    if isinstance(value, int):
        return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return mlir.FloatAttr.get(mlir.F64Type.get(), value)
    if isinstance(value, str):
        return mlir.StringAttr.get(value)
    if isinstance(value, (Type, mlir.Type)):
        return mlir.TypeAttr.get(build_type(value))
    if isinstance(value, (list, tuple)):
        return mlir.ArrayAttr.get([attribute(item) for item in value])
    if isinstance(value, Mapping):
        return mlir.DictAttr.get({key: attribute(item) for key, item in value.items()})
    return value


def segments(*sizes: int) -> mlir.Attribute:
    """The `operandSegmentSizes` of an operation with several operand lists."""
    return mlir.DenseI32ArrayAttr.get(list(sizes))


def create(
    name: str, operands: Sequence[Value] = (), results: Sequence[AnyType] = (), /, regions: int = 0, **attributes: Any
) -> mlir.Operation:
    """Emits any operation, registered or not."""
    return mlir.Operation.create(
        name,
        results=[build_type(type) for type in results],
        operands=[operand.raw for operand in operands],
        attributes={key: attribute(value) for key, value in attributes.items()},
        regions=regions,
    ).operation


def emit(name: str, operands: Sequence[Value], result: AnyType, /, **attributes: Any) -> Value:
    """Emits an operation that has one result."""
    return Value(create(name, operands, [result], **attributes).result)


def scalar_attribute(number: Number, type: Type) -> mlir.Attribute:
    if type.is_float:
        return mlir.FloatAttr.get(type.element.build(), float(number))
    half = 1 << type.bits - 1
    return mlir.IntegerAttr.get(type.element.build(), (int(number) + half) % (2 * half) - half)


def constant(value: Number | Sequence[Number], type: Type) -> Value:
    """A scalar, a splat, or one number a lane. Integers may be written signed or unsigned."""
    if isinstance(value, Sequence):
        literal = mlir.DenseElementsAttr.get([scalar_attribute(item, type) for item in value], type.build())
    elif type.container:
        literal = mlir.DenseElementsAttr.get_splat(type.build(), scalar_attribute(value, type))
    else:
        literal = scalar_attribute(value, type)
    return emit("arith.constant", [], type, value=literal)


def as_value(value: Value | Number, type: Type = INDEX) -> Value:
    return value if isinstance(value, Value) else constant(value, type)


_INT_PREDICATES = {"==": 0, "!=": 1, "<": 2, "<=": 3, ">": 4, ">=": 5, "below": 6}
_FLOAT_PREDICATES = {"==": 1, ">": 2, ">=": 3, "<": 4, "<=": 5, "!=": 13}


class Value:
    def __init__(self, raw: mlir.Value) -> None:
        self.raw = raw

    @functools.cached_property
    def type(self) -> Type:
        return Type.of(self.raw.type)

    def __bool__(self) -> bool:
        raise TypeError("an IR value is unknown while building; use select() or when()")

    def _binary(self, on_ints: str, on_floats: str, other: Value | Number, swap: bool = False) -> Value:
        operands = [self, as_value(other, self.type)]
        name = on_floats if self.type.is_float else on_ints
        if not name or operands[1].type != self.type:
            raise TypeError(f"no {on_ints or on_floats} of {self.type} and {operands[1].type}")
        return emit(f"arith.{name}", operands[::-1] if swap else operands, self.raw.type)

    def _compare(self, relation: str, other: Value | Number) -> Value:
        name, table = ("cmpf", _FLOAT_PREDICATES) if self.type.is_float else ("cmpi", _INT_PREDICATES)
        operands = [self, as_value(other, self.type)]
        return emit(f"arith.{name}", operands, self.type.holding(I1), predicate=table[relation])

    def __add__(self, other: Value | Number) -> Value:
        return self._binary("addi", "addf", other)

    def __sub__(self, other: Value | Number) -> Value:
        return self._binary("subi", "subf", other)

    def __rsub__(self, other: Number) -> Value:
        return self._binary("subi", "subf", other, swap=True)

    def __mul__(self, other: Value | Number) -> Value:
        return self._binary("muli", "mulf", other)

    def __truediv__(self, other: Value | Number) -> Value:
        return self._binary("", "divf", other)

    def __rtruediv__(self, other: Number) -> Value:
        return self._binary("", "divf", other, swap=True)

    def __floordiv__(self, other: Value | int) -> Value:
        return self._binary("divui", "", other)

    def __mod__(self, other: Value | int) -> Value:
        return self._binary("remui", "", other)

    def __and__(self, other: Value | int) -> Value:
        return self._binary("andi", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._binary("ori", "", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._binary("xori", "", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary("shli", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary("shrui", "", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Value | Number) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Value | Number) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Value | Number) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Value | Number) -> Value:
        return self._compare(">=", other)

    def eq(self, other: Value | Number) -> Value:
        return self._compare("==", other)

    def ne(self, other: Value | Number) -> Value:
        return self._compare("!=", other)

    def is_index_of(self, length: Value) -> Value:
        """Whether this integer is from 0 to below `length`, in one unsigned comparison."""
        return self._compare("below", length)

    def min(self, other: Value | Number) -> Value:
        """Signed for integers; NaN wins among floats."""
        return self._binary("minsi", "minimumf", other)

    def max(self, other: Value | Number) -> Value:
        """Signed for integers; NaN wins among floats."""
        return self._binary("maxsi", "maximumf", other)

    def shift_right_signed(self, other: Value | int) -> Value:
        return self._binary("shrsi", "", other)

    def bitcast(self, element: Type) -> Value:
        """The same bits as another element type. A vector's lane count follows from the widths."""
        source = self.type
        if source.element == element:
            return self
        if source.bits == element.bits:
            return emit("arith.bitcast", [self], source.holding(element))
        (lanes,) = source.shape
        assert lanes is not None
        return emit("vector.bitcast", [self], Type(element.scalar, (lanes * source.bits // element.bits,), "vector"))

    def to(self, element: Type, signed: bool = False) -> Value:
        """Converts the number with IREE's own conversion. Low-precision floats and bfloat16 need kernels.codecs."""
        source, sign = self.type.element, "s" if signed else "u"
        if source == element:
            return self
        if INDEX in (source, element):
            name = "index_cast" if signed else "index_castui"
        elif source.is_float != element.is_float:
            name = f"fpto{sign}i" if source.is_float else f"{sign}itofp"
        elif source.is_float:
            name = "extf" if element.bits > source.bits else "truncf"
        else:
            name = f"ext{sign}i" if element.bits > source.bits else "trunci"
        return emit(f"arith.{name}", [self], self.type.holding(element))


def select(condition: Value, if_true: Value | Number, if_false: Value | Number) -> Value:
    """At least one of the two choices must be a value, to give the type."""
    type = next(choice.type for choice in (if_true, if_false) if isinstance(choice, Value))
    return emit("arith.select", [condition, as_value(if_true, type), as_value(if_false, type)], type)


def fma(x: Value, y: Value, addend: Value) -> Value:
    return emit("vector.fma" if x.type.container == "vector" else "math.fma", [x, y, addend], x.type)
