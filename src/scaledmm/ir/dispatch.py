"""Hand-written dispatches: functions on flat buffers, which IREE runs once for each workgroup of a grid."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scaledmm.ir import tensors, vectors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import at_module_level, fill_region, function, is_defined
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import BF16, I1, I8, I16, I32, INDEX, Type, vector
from scaledmm.ir.values import Value, as_value, constant, create, emit, scalar_attribute, segments

_ALIGNMENT = 64


@dataclass(frozen=True)
class Buffer:
    """A flat array. Positions count elements, and nothing checks them."""

    memref: Value
    element: Type
    size: Size

    def load(self, at: Size, lanes: int) -> Value:
        return emit("vector.load", self._place(at, lanes), vector(lanes, self.element))

    def load_aligned(self, at: Size, lanes: int) -> Value:
        """From an address that is a multiple of the vector's size, so that a GPU needs one instruction."""
        size = lanes * self.element.bits // 8
        return emit("vector.load", self._place(at, lanes), vector(lanes, self.element), alignment=size)

    def item(self, at: Size) -> Value:
        return emit("memref.load", self._place(at, 1), self.element)

    def load_as(self, at: Size, lanes: int, element: Type) -> Value:
        """The bytes at a position as `lanes` values of another type."""
        return vectors.reinterpret(self.load(at, lanes * element.bits // self.element.bits), element)

    def store(self, at: Size, value: Value) -> None:
        """Stores a scalar or a vector. One of another element type is stored as its bytes."""
        value = (value if value.type.shape else vectors.splat(value, 1)).bitcast(self.element)
        create("vector.store", [value, *self._place(at, vectors.lanes_of(value))])

    def load_first(self, at: Size, lanes: int, count: Value) -> Value:
        """The `count` elements at a position, which are at most `lanes`, and then zeros."""
        zeros = constant(0, vector(lanes, self.element))
        return emit(
            "vector.maskedload", [*self._place(at, count), vectors.first_lanes(count, lanes), zeros], zeros.type
        )

    def store_first(self, at: Size, value: Value, count: Value) -> None:
        mask = vectors.first_lanes(count, vectors.lanes_of(value))
        create("vector.maskedstore", [*self._place(at, count), mask, value.bitcast(self.element)])

    def prefetch(self, at: Size, level: int = 1) -> None:
        """Asks for a line in the cache of this level. The position may lie past the end."""
        locality = scalar_attribute(4 - level, I32)
        create("memref.prefetch", [self.memref, as_value(at)], isWrite=False, isDataCache=True, localityHint=locality)

    def window(self, start: Size) -> Buffer:
        """The rest of this buffer, with positions that count from `start`."""
        return _Window(self.memref, self.element, self.size - start, self, start)

    def _place(self, at: Size, count: Size) -> list[Value]:
        """Every access of `count` elements passes through here, so that a test can check its bounds."""
        return [self.memref, as_value(at)]


@dataclass(frozen=True)
class _Window(Buffer):
    whole: Buffer
    start: Size

    def prefetch(self, at: Size, level: int = 1) -> None:
        self.whole.prefetch(at + self.start, level)

    def _place(self, at: Size, count: Size) -> list[Value]:
        return self.whole._place(at + self.start, count)


def stored_as(element: Type) -> Type:
    """The element of a buffer for a tensor's. IREE rewrites bfloat16 in buffers, so kernels never name it."""
    return {BF16: I16, I1: I8}.get(element, element)


def scratch(size: int, element: Type) -> Buffer:
    """An array on the workgroup's stack. Make it outside any loop or branch."""
    type = mlir.Type.parse(f"memref<{size}x{element}>")
    memref = emit("memref.alloca", [], type, alignment=_ALIGNMENT, operandSegmentSizes=segments(0, 0))
    return Buffer(memref, element, size)


def workgroup(axis: int = 0) -> Value:
    return emit("stream.dispatch.workgroup.id", [], INDEX, dimension=scalar_attribute(axis, INDEX))


def workgroups(axis: int = 0) -> Value:
    return emit("stream.dispatch.workgroup.count", [], INDEX, dimension=scalar_attribute(axis, INDEX))


def dispatch(
    name: str,
    grid: Sequence[Size],
    sizes: Sequence[Size],
    inputs: Sequence[Value],
    outputs: Sequence[tuple[Sequence[Size], Type]],
    body: Callable[..., None],
    in_place: Sequence[int] = (),
    threads: tuple[int, int] | None = None,
    notes: Mapping[str, object] = {},
) -> list[Value]:
    """Runs `body(*sizes, *input buffers, *output buffers)` in each workgroup of a grid.

    A GPU's grid has up to three axes, and a CPU's two: IREE's CPU runtime keeps only 16 bits of a third.
    Launches of one `name` share its first definition.
    `body` may use no value from outside: it gets index values through `sizes`, where an int stays an int.
    Returns new tensors of the shapes and elements in `outputs`, and then the new values of the inputs at the indices
    `in_place`, which `body` may write too. Those must have static shapes.
    On a GPU, `threads` are those of a workgroup and of a subgroup. `notes` become attributes of the executable.
    """
    assert len(grid) <= (3 if threads else 2)
    shapes = [*map(tensors.sizes, inputs), *(shape for shape, _ in outputs)]
    elements = [*(value.type.element for value in inputs), *(element for _, element in outputs)]
    numbers = [*sizes, *(functools.reduce(operator.mul, shape) if shape else 1 for shape in shapes)]
    scalars = tensors.dynamic(numbers)

    def entry(*arguments: Value) -> None:
        passed = iter(arguments)
        known = [number if isinstance(number, int) else next(passed) for number in numbers]
        body(*known[: len(sizes)], *map(_bound, passed, elements, known[len(sizes) :]))

    if not is_defined(name):
        types = [INDEX] * len(scalars) + [mlir.Type.parse("!stream.binding")] * len(shapes)
        _executable(name, len(grid), types, entry, threads, notes)
    dims = [
        tensors.dynamic([size for shape in part for size in shape])
        for part in (shapes[: len(inputs)], shapes[len(inputs) :])
    ]
    groups = [[as_value(count) for count in grid], [*scalars, *inputs], *dims]
    tied = [-1] * len(outputs) + [len(scalars) + index for index in in_place]
    operation = create(
        "flow.dispatch",
        [value for group in groups for value in group],
        [*(tensors.shaped(shape, element) for shape, element in outputs), *(inputs[index].type for index in in_place)],
        entry_points=[mlir.SymbolRefAttr.get([name, name])],
        operandSegmentSizes=segments(*map(len, groups)),
        tied_operands=[scalar_attribute(index, INDEX) for index in tied],
    )
    return [Value(result) for result in operation.results]


def _bound(binding: Value, element: Type, size: Size) -> Buffer:
    element = stored_as(element)
    type = mlir.Type.parse(f"memref<?x{element}, strided<[1], offset: ?>>")
    return Buffer(emit("stream.binding.subspan", [binding, as_value(0), as_value(size)], type), element, size)


def _executable(
    name: str,
    axes: int,
    arguments: Sequence[Type | mlir.Type],
    entry: Callable[..., None],
    threads: tuple[int, int] | None,
    notes: Mapping[str, object],
) -> None:
    def workgroup_counts(*counts: Value) -> list[Value]:
        return [*counts, *(as_value(1) for _ in range(3 - axes))]

    def contents() -> None:
        symbol = mlir.FlatSymbolRefAttr.get(name)
        export = create("stream.executable.export", regions=1, sym_name=name, function_ref=symbol)
        fill_region(export.regions[0], [INDEX] * axes, workgroup_counts, "stream.return")
        shape = " workgroup_size = [{}, 1, 1] subgroup_size = {}".format(*threads) if threads else ""
        as_written = mlir.Attribute.parse(
            f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{shape}>"
        )
        with mlir.InsertionPoint(mlir.Block.create_at_start(create("builtin.module", regions=1).regions[0])):
            function(name, arguments, entry, public=True, translation_info=as_written)

    with at_module_level():
        executable = create("stream.executable", regions=1, sym_name=name, sym_visibility="private", **notes)
    fill_region(executable.regions[0], [], contents, "stream.executable.end")
