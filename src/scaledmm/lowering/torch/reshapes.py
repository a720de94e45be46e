"""Reshapes. With dynamic sizes torch-mlir guesses which axes belong together, and can silently guess wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_ops import items, shape_of
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.lowering.torch.pointwise import require_of_sizes, size

Groups = list[list[int]]  # runs of neighbouring axes


def lower_reshape(operation: mlir.Operation, x: Value, given: Value) -> Value:
    source, wanted = to_builtin(x), shape_of(Value(operation.result))
    sizes = [size(item) if static is None else static for item, static in zip(items(given), wanted, strict=True)]
    count = as_value(math.prod(tensors.sizes(source)))
    if -1 in sizes:
        known = as_value(math.prod(size for size in sizes if size != -1))
        sizes[sizes.index(-1)] = count // known.max(1)
    if None in (*wanted, *source.type.shape):
        require_of_sizes(lambda: count.eq(math.prod(sizes)))
    return reshaped(source, sizes)


def reshaped(source: Value, sizes: Sequence[Size], ones: bool = False) -> Value:
    """If it can be, in a form that IREE fuses across. `ones` vouches that the new shape only adds axes of size 1."""
    old, type = source.type.shape, tensors.shaped(sizes, source.type.element)
    if ones or not old:
        return _expanded(source, _groups_of_ones(old, type.shape), sizes)
    if not sizes:
        return _collapsed(tensors.cast(source, tensors.shaped([1] * len(old), type.element)), [])
    if max(old.count(None), type.shape.count(None)) > 1 or (None in old) != (None in type.shape):
        return tensors.reshape(source, sizes)
    before, after = _matching_groups(old, type.shape)
    return _expanded(_collapsed(source, before), after, sizes)


def _groups_of_ones(old: Shape, new: Shape) -> Groups:
    starts, axis = [], 0
    for kept in old:
        axis = new.index(kept, axis) + 1
        starts.append(axis - 1)
    return _runs([0, *starts[1:], len(new)]) if old else []


def _matching_groups(old: Shape, new: Shape) -> tuple[Groups, Groups]:
    """Cuts both shapes wherever the static sizes show that as many elements lie before, or after, the cut."""

    def measures(shape: Shape) -> dict[tuple[bool, int], int]:
        parts = ((cut, shape[cut:] if None in shape[:cut] else shape[:cut]) for cut in range(1, len(shape)))
        return {(None in shape[:cut], math.prod(size or 0 for size in part)): cut for cut, part in parts}

    left, right = measures(old), measures(new)
    common = [measure for measure in left if measure in right]
    return _runs([0, *map(left.__getitem__, common), len(old)]), _runs([0, *map(right.__getitem__, common), len(new)])


def _runs(cuts: list[int]) -> Groups:
    return [list(range(start, end)) for start, end in itertools.pairwise(cuts)]


def _collapsed(source: Value, groups: Groups) -> Value:
    if len(groups) == len(source.type.shape):
        return source
    sizes = tensors.sizes(source)
    type = tensors.shaped([math.prod(sizes[axis] for axis in group) for group in groups], source.type.element)
    return emit("tensor.collapse_shape", [source], type, reassociation=groups)


def _expanded(source: Value, groups: Groups, sizes: Sequence[Size]) -> Value:
    if len(groups) == len(sizes):
        return source
    unknown = mlir.ShapedType.get_dynamic_size()
    static = mlir.DenseI64ArrayAttr.get([size if isinstance(size, int) else unknown for size in sizes])
    given, type = [source, *tensors.dynamic(sizes)], tensors.shaped(sizes, source.type.element)
    return emit("tensor.expand_shape", given, type, reassociation=groups, static_output_shape=static)
