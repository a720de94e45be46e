"""Reading a tensor at indices, which `checks` has put in range."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_ops import dtype_of, is_none, items, shape_of
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import INDEX
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.gpu.matmul import flow
from scaledmm.lowering.torch.pointwise import axis_of, require_of_sizes
from scaledmm.lowering.torch.reshapes import reshaped


class Selection:
    """`x[indices]`, on builtin tensors: its sizes, and where each of its elements lies in `x`."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        self._indices = {axis: index for axis, index in enumerate(indices) if index is not None}
        indexed, sizes = list(self._indices), tensors.sizes(x)
        self.depth = indexed[-1] + 1  # the axes from here on are taken whole
        # The indices' axes take the place of those that they index if these are neighbours, and else come first.
        self._start = indexed[0] if self.depth - indexed[0] == len(indexed) else 0
        common = _broadcast_sizes(list(self._indices.values()))
        others = [size for axis, size in enumerate(sizes) if axis not in self._indices]
        self._end, self._rank = self._start + len(common), len(sizes)
        self.sizes = [*others[: self._start], *common, *others[self._start :]]

    def place(self, *position: Value) -> list[Value]:
        """`position` may leave out the axes that are taken whole, and then so does the place."""
        common, others = position[self._start : self._end], [*position[: self._start], *position[self._end :]]
        for axis, index in self._indices.items():
            others.insert(axis, broadcast_element(index, common).to(INDEX, signed=True))
        return others


def broadcast_element(tensor: Value, position: Sequence[Value]) -> Value:
    """`tensor` may have more axes than `position`, of size 1."""
    axes = enumerate(tensor.type.shape, -len(tensor.type.shape))
    return tensors.extract(tensor, *(0 if size == 1 else position[axis] for axis, size in axes))


def require_broadcast(tensor: Value, sizes: Sequence[Size]) -> None:
    for own, wanted in zip(reversed(tensors.sizes(tensor)), reversed(sizes), strict=False):
        if own != 1 and tensors.dynamic([own, wanted]):
            require_of_sizes(lambda own=own, wanted=wanted: as_value(own).eq(wanted))


def require_within(index: Value, x: Value, skipped: int | None = None) -> None:
    for axis, (own, limit) in enumerate(zip(tensors.sizes(index), tensors.sizes(x), strict=True)):
        if axis != skipped and tensors.dynamic([own, limit]):
            require_of_sizes(lambda own=own, limit=limit: as_value(own) <= limit)


def _broadcast_sizes(indices: Sequence[Value]) -> list[Size]:
    shapes, common = [tensors.sizes(index) for index in indices], []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        common.append(sizes[0] if sizes else 1)
    for index in indices[len(indices) == 1 :]:
        require_broadcast(index, common)
    return common


def with_an_axis(tensor: Value) -> Value:
    """A Torch tensor as a builtin one. Eager takes a 0-d tensor for one of a single element here."""
    builtin = to_builtin(tensor)
    return builtin if builtin.type.shape else reshaped(builtin, [1])


def shaped_as(builtin: Value, result: mlir.Value) -> Value:
    """Undoes `with_an_axis`."""
    return builtin if shape_of(Value(result)) else reshaped(builtin, [])


def index_list(indices: Value) -> list[Value | None]:
    return [None if is_none(index) else to_builtin(index) for index in items(indices)]


def _selected(x: Value, indices: Sequence[Value | None]) -> Value:
    selection = Selection(x, indices)
    return tensors.generate(selection.sizes, x.type.element, lambda *at: tensors.extract(x, *selection.place(*at)))


def _selected_apart(x: Value, indices: Sequence[Value | None]) -> Value:
    return flow.one_launch(Selection(x, indices).sizes, x.type.element, lambda: _selected(x, indices))


def lower_index(operation: mlir.Operation, x: Value, indices: Value, on_cpu: bool = False) -> Value:
    """IREE would fuse the gather into a user that broadcasts it, as a padding mask's does, and repeat it there.

    The scales of a batch's embeddings gain an axis first.
    """
    shape = shape_of(Value(operation.result))
    users = [Value(result) for use in operation.result.uses for result in use.owner.results]
    shapes, ones = [shape_of(user) for user in users if dtype_of(user)], shape.count(1)
    is_repeated = any(each.count(1) < ones <= len(each) for each in shapes)
    is_repeated |= on_cpu and len(shape) > 2 and (*shape, 1) in shapes
    return (_selected_apart if is_repeated else _selected)(to_builtin(x), index_list(indices))


def lower_embedding(operation: mlir.Operation, table: Value, index: Value, *_: Value, on_cpu: bool = False) -> Value:
    """Left to itself, IREE flattens a batch's lookup, and then finds each element of a row by two divisions."""
    is_batch = len(shape_of(index)) > 1
    return (_selected_apart if on_cpu and is_batch else _selected)(to_builtin(table), [to_builtin(index)])


def lower_index_select(operation: mlir.Operation, x: Value, dim: Value, index: Value) -> Value:
    return shaped_as(_selected(with_an_axis(x), [*[None] * axis_of(dim, x), with_an_axis(index)]), operation.result)


def lower_gather(operation: mlir.Operation, x: Value, dim: Value, index: Value, _: Value) -> Value:
    source, indices, axis = with_an_axis(x), with_an_axis(index), axis_of(dim, x)
    require_within(indices, source, skipped=axis)
    return shaped_as(gathered(source, axis, indices), operation.result)


def gathered(x: Value, axis: int, indices: Value) -> Value:
    return tensors.elementwise(
        [indices], x.type.element, lambda index: tensors.extract(x, *place_along(axis, index, x))
    )


def place_along(axis: int, index: Value, x: Value) -> list[Value]:
    """Inside a generic: the current position, with `index` for that on one axis."""
    return [index.to(INDEX, True) if own == axis else tensors.loop_index(own) for own in range(len(x.type.shape))]
