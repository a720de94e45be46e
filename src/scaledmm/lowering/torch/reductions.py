"""Sums, products and extremes along axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import is_used, results
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import family, is_none, items, shape_of
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import F32, F64, I64, Type
from scaledmm.ir.values import Value, as_value, select
from scaledmm.lowering.torch import blocks
from scaledmm.lowering.torch.casts import cast, convert
from scaledmm.lowering.torch.elementwise import KEEPS_SUBNORMALS
from scaledmm.lowering.torch.pointwise import axis_of, computing_type, type_of
from scaledmm.lowering.torch.reshapes import reshaped
from scaledmm.lowering.torch.transcendental import bits_of

EXTREMES = frozenset(("max", "amax", "argmax", "min", "amin", "argmin"))
# The most terms that are summed one after another in their own type. A GPU shares out a row among its threads.
_SHORT_SUM, _SHORT_SUM_ON_GPU = 256, 16384


class _Reduction:
    """Of the tensor `x` along `dim`: one axis, a list, or all of them."""

    def __init__(self, x: Value, dim: Value | None = None) -> None:
        self.letters = AXES[: len(shape_of(x))]
        given = [] if dim is None or is_none(dim) else [axis_of(axis, x) for axis in items(dim)]
        self.axes = [axis for axis in range(len(self.letters)) if axis in given or not given]
        self.kept = "".join(letter for axis, letter in enumerate(self.letters) if axis not in self.axes)
        self.sizes = tensors.sizes(to_builtin(x))

    def fold(self, source: Value, first: float, type: Type, step: Callable[..., Value], *reduced: Value) -> Value:
        """`step` takes an element of `source`, one of each tensor in `reduced`, and the result so far."""
        start = tensors.full([self.sizes[self.letters.index(letter)] for letter in self.kept], first, type)
        inputs = [(source, self.letters), *((value, self.kept) for value in reduced)]
        return tensors.generic(inputs, (start, self.kept), step, self.letters)

    def finish(self, folded: Value, result: Value, last_step: Callable[[Value], Value]) -> Value:
        stored = tensors.elementwise([folded], Type(type_of(result).storage), last_step)
        if len(shape_of(result)) == len(self.kept):
            return stored
        return reshaped(stored, [1 if axis in self.axes else size for axis, size in enumerate(self.sizes)], ones=True)


def lower_total(operation: mlir.Operation, x: Value, *arguments: Value, on_cpu: bool = False) -> Value:
    """`sum`, `mean` and `prod`. The last argument is a dtype."""
    result, reduction = Value(operation.result), _Reduction(x, *arguments[:-1][:1])
    dtype, computing = type_of(result), computing_type(type_of(result))
    source, count = to_builtin(cast(cast(x, dtype), computing)), math.prod(reduction.sizes[a] for a in reduction.axes)
    element = source.type.element
    is_short = isinstance(count, int) and count <= (_SHORT_SUM if on_cpu else _SHORT_SUM_ON_GPU)
    # IREE adds a dynamic batch's last rows in another order. In float64, that does not show in a row's result.
    is_short &= not (on_cpu and element == F32 and None in shape_of(x))
    if family(operation) == "prod":
        total = reduction.fold(source, 1, element, operator.mul)
    elif is_short or not element.is_float:
        total = reduction.fold(source, 0, element, operator.add)
    elif on_cpu and element == F32:
        total = reduction.fold(source, 0, F64, lambda term, total: total + term.to(F64))
    else:
        total = functools.reduce(blocks.summed, reversed(reduction.axes), source)

    def last_step(value: Value) -> Value:
        value = value / as_value(count).to(I64).to(value.type) if family(operation) == "mean" else value
        return convert(value.to(element), computing, dtype)

    return reduction.finish(total, result, last_step)


def lower_extreme(operation: mlir.Operation, x: Value, *arguments: Value) -> list[Value]:
    """The extreme, its first position, or both."""
    name, reduction, dtype = family(operation), _Reduction(x, *arguments[:1]), type_of(x)
    largest, computing, wanted = name.endswith("max"), computing_type(dtype), results(operation)
    numbers = to_builtin(cast(x, computing))
    gives_position = name.startswith("arg") or len(wanted) == 2
    # The hardware's maximum flushes subnormals, and NaN equals nothing, so it cannot be found again.
    by_keys = KEEPS_SUBNORMALS in operation.attributes or (gives_position and is_used(wanted[-1].raw))
    source = ordered_keys(numbers, nan_first=not largest) if by_keys else numbers
    bound = math.inf if source.type.is_float else 2 ** (source.type.bits - 1) - 1
    first = bound if not largest else -bound if source.type.is_float else -bound - 1
    best = reduction.fold(source, first, source.type.element, Value.max if largest else Value.min)
    found = []
    if not name.startswith("arg"):
        found.append(reduction.finish(best, wanted[0], lambda value: _stored(value, computing, dtype)))
    if gives_position:
        found.append(reduction.finish(_first_position(reduction, source, best), wanted[-1], lambda value: value))
    return found


def ordered_keys(numbers: Value, nan_first: bool = False) -> Value:
    """Integers that are ordered like a tensor's numbers, with both zeros equal, and NaN last or first."""
    if not numbers.type.is_float:
        return numbers
    top = 2 ** (numbers.type.bits - 1) - 1

    def key(number: Value) -> Value:
        size = bits_of(number) & top
        return select(number.ne(number), -top if nan_first else top, select(bits_of(number) < 0, 0 - size, size))

    return tensors.elementwise([numbers], Type(f"i{numbers.type.bits}"), key)


def _stored(value: Value, computing: DType, dtype: DType) -> Value:
    if computing in (dtypes.F32, dtypes.F64) and not value.type.is_float:
        value = select(value < 0, 0 - value | 1 << value.type.bits - 1, value).bitcast(Type(computing.storage))
    return convert(value, computing, dtype)


def _first_position(reduction: _Reduction, keys: Value, best: Value) -> Value:
    def step(key: Value, wanted: Value, earlier: Value) -> Value:
        position = as_value(0)
        for axis in reduction.axes:
            position = position * reduction.sizes[axis] + tensors.loop_index(axis)
        return earlier.min(select(key.eq(wanted), position.to(I64), 2**63 - 1))

    return reduction.fold(keys, 2**63 - 1, I64, step, best)
