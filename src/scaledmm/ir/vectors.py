"""Operations that move values between the lanes of one-dimensional vectors, and machine instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import I32, Type, vector
from scaledmm.ir.values import AnyType, Value, as_value, constant, emit, segments


def lanes_of(value: Value) -> int:
    (lanes,) = value.type.shape
    assert lanes is not None
    return lanes


def splat(scalar: Value, lanes: int) -> Value:
    return emit("vector.broadcast", [scalar], vector(lanes, scalar.type))


def lane(value: Value, index: Value | int) -> Value:
    position = mlir.DenseI64ArrayAttr.get([mlir.ShapedType.get_dynamic_size()])
    return emit("vector.extract", [value, as_value(index)], value.type.element, static_position=position)


def from_lanes(scalars: Sequence[Value]) -> Value:
    return emit("vector.from_elements", scalars, vector(len(scalars), scalars[0].type))


def first_lanes(count: Value, lanes: int) -> Value:
    """The mask of the lanes below an index, which may be negative."""
    return constant(range(lanes), vector(lanes, I32)) < splat(count.to(I32, signed=True), lanes)


def reinterpret(value: Value, element: Type) -> Value:
    """`Value.bitcast` for a CPU. IREE miscompiles an integer extension of a `vector.bitcast` between widths."""
    type = vector(lanes_of(value) * value.type.bits // element.bits, element)
    return value if type == value.type else emit("llvm.bitcast", [value], type)


def shuffle(first: Value, order: Iterable[int], second: Value | None = None) -> Value:
    """The lanes that `order` names, counting through `first` and then `second`."""
    mask = list(order)
    operands = [first, first if second is None else second]
    return emit("vector.shuffle", operands, vector(len(mask), first.type), mask=mlir.DenseI64ArrayAttr.get(mask))


def split(value: Value, lanes: int) -> list[Value]:
    return [shuffle(value, range(start, start + lanes)) for start in range(0, lanes_of(value), lanes)]


def concatenate(parts: Sequence[Value]) -> Value:
    return functools.reduce(lambda x, y: shuffle(x, range(lanes_of(x) + lanes_of(y)), y), parts)


def zero_padded(value: Value, lanes: int) -> Value:
    return shuffle(value, (min(index, lanes_of(value)) for index in range(lanes)), constant(0, value.type))


def interleave(*parts: Value) -> Value:
    """The first lane of each, then the second of each, and so on."""
    lanes, count = lanes_of(parts[0]), len(parts)
    order = (index // count + index % count * lanes for index in range(count * lanes))
    return shuffle(parts[0], order, parts[1]) if count == 2 else shuffle(concatenate(parts), order)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A square matrix, whose size is a power of two."""
    size = len(rows)
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [half for upper, lower in pairs for half in split(interleave(upper, lower), size)]
    return list(rows)


def reduce(kind: str, value: Value) -> Value:
    """The lanes combined by one of the vector dialect's kinds, such as `add`, `maxsi` or `maximumf`."""
    return emit("vector.reduction", [value], value.type.element, kind=mlir.Attribute.parse(f"#vector.kind<{kind}>"))


def reduce_each(combine: Callable[[Value, Value], Value], rows: Sequence[Value]) -> Value:
    """A lane for each row, in far fewer shuffles than a `reduce` of each. Both sizes are powers of two."""
    width = lanes_of(rows[0])
    while width := width // 2:
        pairs = [concatenate(rows[at : at + 2]) for at in range(0, len(rows), 2)]
        lower = [index for index in range(lanes_of(pairs[0])) if not index & width]
        rows = [combine(shuffle(pair, lower), shuffle(pair, (index + width for index in lower))) for pair in pairs]
    return concatenate(rows)


def intrinsic(name: str, operands: Sequence[Value], result: AnyType) -> Value:
    """Calls `llvm.<name>`. One that the target lacks aborts the compiler."""
    counts = {"operandSegmentSizes": segments(len(operands), 0), "op_bundle_sizes": segments()}
    return emit("llvm.call_intrinsic", operands, result, intrin=f"llvm.{name}", **counts)


def assembly(text: str, constraints: str, operands: Sequence[Value], result: Type, ordered: bool = True) -> Value:
    """Inline assembly. LLVM keeps `ordered` statements in their order."""
    effects = {"has_side_effects": mlir.UnitAttr.get()} if ordered else {}
    return emit("llvm.inline_asm", operands, result, asm_string=text, constraints=constraints, **effects)
