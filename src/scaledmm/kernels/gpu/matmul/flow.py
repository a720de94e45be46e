"""The operations of IREE's own that GPU kernels need on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.ir import tensors
from scaledmm.ir.control import fill_region
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, as_value, create, emit, segments


def one_launch(shape: Sequence[Size], element: Type, body: Callable[[], Value]) -> Value:
    """What `body` builds becomes one kernel as it stands: IREE neither splits it, hoists from it nor reshapes it."""
    sizes = tensors.dynamic(shape)
    type, counts = tensors.shaped(shape, element), segments(len(sizes), 0)
    region = create("flow.dispatch.region", sizes, [type], regions=2, operandSegmentSizes=counts)
    fill_region(region.regions[0], [], lambda: [body()], "flow.return")
    return Value(region.result)


def view(source: Value, shape: Sequence[Size], element: Type) -> Value:
    """The same memory with another shape and element type."""
    if element == source.type.element:
        return tensors.reshape(source, shape)
    before, after = tensors.dynamic(tensors.sizes(source)), tensors.dynamic(shape)
    type, counts = tensors.shaped(shape, element), segments(1, len(before), len(after))
    return emit("iree_tensor_ext.bitcast", [source, *before, *after], type, operandSegmentSizes=counts)


def gather(shape: Sequence[Size], element: Type, body: Callable[..., Value]) -> Value:
    """`tensors.generate` in a kernel of its own, which keeps it out of the matmul's inner loop."""
    return one_launch(shape, element, lambda: tensors.generate(shape, element, body))


def clamped(index: Value, size: Size) -> Value:
    return index.min(as_value(size) - 1)
