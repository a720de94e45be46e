"""Whole-tensor operations, which IREE fuses and compiles for any target."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import enclosing_function, fill_region
from scaledmm.ir.types import I32, INDEX, Type, tensor
from scaledmm.ir.values import Value, as_value, create, emit, segments

Size = Value | int
AXES = "abcdefghijklmnop"
BARRIER = "iree_tensor_ext.compute_barrier.start"


def dim(source: Value, axis: int) -> Size:
    """A size: an int where it is static."""
    size = source.type.shape[axis]
    return size if size is not None else emit("tensor.dim", [source, as_value(axis)], INDEX)


def sizes(source: Value) -> list[Size]:
    return [dim(source, axis) for axis in range(len(source.type.shape))]


def dynamic(shape: Sequence[Size]) -> list[Value]:
    return [size for size in shape if isinstance(size, Value)]


def static(size: Size) -> int:
    """Of a size that cannot be dynamic here."""
    assert isinstance(size, int)
    return size


def shaped(shape: Sequence[Size], element: Type) -> Type:
    return tensor(tuple(size if isinstance(size, int) else None for size in shape), element)


def empty(shape: Sequence[Size], element: Type) -> Value:
    return emit("tensor.empty", dynamic(shape), shaped(shape, element))


def cast(source: Value, type: Type) -> Value:
    """Adds or forgets static sizes."""
    return source if source.type == type else emit("tensor.cast", [source], type)


def reshape(source: Value, shape: Sequence[Size]) -> Value:
    """The same elements in another shape. It moves no data, and IREE fuses nothing across it."""
    type, before, after = shaped(shape, source.type.element), dynamic(sizes(source)), dynamic(shape)
    if type == source.type and len(after) <= 1:
        return source
    counts = segments(1, len(before), len(after))
    return emit("flow.tensor.reshape", [source, *before, *after], type, operandSegmentSizes=counts)


def materialised(source: Value) -> Value:
    """The same tensor, which its users read whole from memory: IREE fuses neither a slice nor a constant into them."""
    return emit(BARRIER, [source, *dynamic(sizes(source))], source.type)


def copied(source: Value) -> Value:
    """The same elements in memory that nothing else refers to. IREE fuses this with what computes them.

    It would drop a plain copy, or merge two, so each depends on a zero of its own that IREE cannot see through.
    """
    element = source.type.element
    with mlir.InsertionPoint.at_block_begin(enclosing_function().regions[0].blocks[0]):  # not amid a command buffer
        zero = emit("util.optimization_barrier", [as_value(0, I32)], I32)
    bits = Type(f"i{element.bits}")
    return elementwise([source], element, lambda each: (each.bitcast(bits) ^ zero.to(bits)).bitcast(element))


def extract(source: Value, *indices: Size) -> Value:
    return emit("tensor.extract", [source, *map(as_value, indices)], source.type.element)


def generic(
    inputs: Sequence[tuple[Value, str]], output: tuple[Value, str], body: Callable[..., Value], loops: str = ""
) -> Value:
    """A `linalg.generic` written like an einsum: each tensor comes with the letters that index it.

    `body` gets one element of each input and of the output. Letters that the output lacks are reduced.
    `loops` orders the letters; by default the output's come first.
    """
    operands = [*inputs, output]
    loops = loops or "".join(dict.fromkeys(output[1] + "".join(letters for _, letters in inputs)))
    maps = [
        mlir.AffineMap.get(len(loops), 0, [mlir.AffineDimExpr.get(loops.index(letter)) for letter in letters])
        for _, letters in operands
    ]
    kinds = ["parallel" if letter in output[1] else "reduction" for letter in loops]
    operation = create(
        "linalg.generic",
        [value for value, _ in operands],
        [output[0].type],
        regions=1,
        indexing_maps=[mlir.AffineMapAttr.get(map) for map in maps],
        iterator_types=[mlir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds],
        operandSegmentSizes=segments(len(inputs), 1),
    )
    elements = [value.type.element for value, _ in operands]
    fill_region(operation.regions[0], elements, lambda *values: [body(*values)], "linalg.yield")
    return Value(operation.result)


def loop_index(axis: int) -> Value:
    """Inside the body of `generic`: the current index of its `axis`-th loop."""
    return emit("linalg.index", [], INDEX, dim=axis)


def elementwise(inputs: Sequence[Value], element: Type, body: Callable[..., Value]) -> Value:
    """`body` applied to each element of tensors of one shape."""
    shape = sizes(inputs[0])
    letters = AXES[: len(shape)]
    output = empty(shape, element), letters
    return generic([(value, letters) for value in inputs], output, lambda *values: body(*values[:-1]))


def generate(shape: Sequence[Size], element: Type, body: Callable[..., Value]) -> Value:
    """The tensor whose element at each index is `body(*index)`."""
    output = empty(shape, element), AXES[: len(shape)]
    return generic([], output, lambda _: body(*map(loop_index, range(len(shape)))))


def full(shape: Sequence[Size], number: float, element: Type) -> Value:
    output = empty(shape, element)
    operation = create(
        "linalg.fill", [as_value(number, element), output], [output.type], regions=1, operandSegmentSizes=segments(1, 1)
    )
    fill_region(operation.regions[0], [element, element], lambda value, _: [value], "linalg.yield")
    return Value(operation.result)


def with_columns(matrix: Value, columns: int) -> Value:
    """Padded with zeros to this width, unless its own is dynamic."""
    rows, found = matrix.type.shape
    if found is None or found == columns:
        return matrix
    operation = create(
        "tensor.pad",
        [matrix],
        [Type(matrix.type.scalar, (rows, columns), "tensor")],
        regions=1,
        static_low=mlir.DenseI64ArrayAttr.get([0, 0]),
        static_high=mlir.DenseI64ArrayAttr.get([0, columns - found]),
        operandSegmentSizes=segments(1, 0, 0),
    )
    zero = matrix.type.element
    fill_region(operation.regions[0], [INDEX, INDEX], lambda *_: [as_value(0, zero)], "tensor.yield")
    return Value(operation.result)


def part(source: Value, starts: Sequence[Size], shape: Sequence[Size], type: Type | None = None) -> Value:
    """A slice, which IREE does not copy where it is contiguous. `type` may leave out axes of size 1."""
    return _slicing("tensor.extract_slice", [source], starts, shape, type or shaped(shape, source.type.element))


def rows_of(source: Value, start: Size, count: Size) -> Value:
    """A slice along the first axis. IREE fuses nothing across it, so its folds cannot get a dynamic one wrong."""
    _, *rest = before = sizes(source)
    starts, shape = [start, *[0] * len(rest)], [count, *rest]
    groups = [[source], dynamic(before), list(map(as_value, starts)), list(map(as_value, shape)), dynamic(shape)]
    operands, type = [value for group in groups for value in group], shaped(shape, source.type.element)
    return emit("flow.tensor.slice", operands, type, operandSegmentSizes=segments(*map(len, groups)))


def with_rows(target: Value, start: Size, source: Value) -> Value:
    """The inverse of `rows_of`."""
    starts = [as_value(each) for each in (start, *[0] * (len(target.type.shape) - 1))]
    groups = [[target], dynamic(sizes(target)), starts, [source], dynamic(sizes(source))]
    operands = [value for group in groups for value in group]
    return emit("flow.tensor.update", operands, target.type, operandSegmentSizes=segments(*map(len, groups)))


def scatter(target: Value, indices: Value, rows: Value, combine: Callable[..., Value], distinct: bool = True) -> Value:
    """`target` with `combine(new, old)` in the rows at the `indices` [n, 1]. IREE does this in place."""
    attributes = {"dimension_map": mlir.DenseI64ArrayAttr.get([0]), "unique_indices": distinct}
    operation = create("iree_linalg_ext.scatter", [rows, indices, target], [target.type], regions=1, **attributes)
    elements = [target.type.element] * 2
    fill_region(operation.regions[0], elements, lambda new, old: [combine(new, old)], "iree_linalg_ext.yield")
    return Value(operation.result)


def known_as(source: Value, shape: Sequence[Size]) -> Value:
    """States the sizes of a tensor that a loop carries or a branch yields, which IREE cannot work out."""
    return emit("flow.tensor.tie_shape", [source, *dynamic(shape)], source.type) if dynamic(shape) else source


def with_part(target: Value, starts: Sequence[Size], shape: Sequence[Size], source: Value) -> Value:
    """`target` with a slice replaced by `source`, which may lack its axes of size 1."""
    return _slicing("tensor.insert_slice", [source, target], starts, shape, target.type)


def _slicing(name: str, given: list[Value], starts: Sequence[Size], shape: Sequence[Size], type: Type) -> Value:
    def static(sizes: Sequence[Size]) -> mlir.Attribute:
        unknown = mlir.ShapedType.get_dynamic_size()
        return mlir.DenseI64ArrayAttr.get([size if isinstance(size, int) else unknown for size in sizes])

    offsets, sizes = dynamic(starts), dynamic(shape)
    return emit(
        name,
        [*given, *offsets, *sizes],
        type,
        static_offsets=static(starts),
        static_sizes=static(shape),
        static_strides=static([1] * len(shape)),
        operandSegmentSizes=segments(*[1] * len(given), len(offsets), len(sizes), 0),
    )
