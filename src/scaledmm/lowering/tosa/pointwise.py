"""Computing on the elements of TOSA tensors. A float of any width is computed in at least float32, and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from scaledmm.errors import Diagnostic
from scaledmm.formats import dtypes
from scaledmm.ir import control, dialect, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import origin
from scaledmm.ir.tensors import AXES, Size
from scaledmm.ir.types import F32, I32, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs, exact
from scaledmm.lowering.torch.reshapes import reshaped
from scaledmm.targets import Target

# A rule returns the values that replace its operation, or None to leave it to the upstream passes.
Rule = Callable[[mlir.Operation, Target], Sequence[Value] | None]

_FLOATS = (*dtypes.HIGH_PRECISION, *dtypes.FP8)


def is_ours(operation: mlir.Operation) -> bool:
    """Whether `operation` is in the function of a description, whose meaning it may take for granted."""
    return dialect.DESCRIPTION in operation.parent.attributes


def on_numbers(rule: Rule) -> Rule:
    """FP4, FP6, E8M0 and MXINT8 are only parts of block-scaled numbers, so nothing computes on them."""

    def guarded(operation: mlir.Operation, target: Target) -> Sequence[Value] | None:
        types = [Type.of(value.type) for value in (*operation.operands, *operation.results)]
        are_numbers = all(tosa.stored_type(type) == type or tosa.dtype_of(type) in _FLOATS for type in types)
        return rule(operation, target) if are_numbers else None

    return guarded


def computing_type(type: Type) -> Type:
    return F32 if tosa.dtype_of(type) in _FLOATS else type.element


def decoded(element: Value, type: Type) -> Value:
    """A stored element of a tensor of `type`."""
    dtype = tosa.dtype_of(type)
    return codecs.decode(element, dtype) if dtype and dtype in _FLOATS else element


def encoded(number: Value, type: Type) -> Value:
    """The inverse of `decoded`. Unlike PyTorch's cast to E4M3, TOSA's does not saturate."""
    dtype = tosa.dtype_of(type)
    if dtype is None or dtype not in _FLOATS:
        return number
    number = number.to(F32)
    if dtype.saturates and (encoding := dtype.encoding):
        rounds_to_largest = (dtype.largest + encoding.value(encoding.largest_code + 1)) / 2
        number = select(exact.magnitude(number).bitcast(F32) > rounds_to_largest, math.nan, number)
    return codecs.encode(number, dtype)


def only_element(tensor: Value) -> Value:
    """Of a zero point or a shift."""
    return decoded(tensors.extract(tosa.stored(tensor), 0), tensor.type)


def saturated(number: Value, type: Type, unsigned: bool = False) -> Value:
    low = 0 if unsigned else -(2 ** (type.bits - 1))
    return number.max(low).min(low + 2**type.bits - 1).to(type.element)


def computed(operation: mlir.Operation, given: Sequence[Value], compute: Callable[..., Value]) -> list[Value]:
    """The operation's result, as `compute` of the numbers of `given`."""
    type = Type.of(operation.result.type)

    def body(*elements: Value) -> Value:
        return encoded(compute(*map(decoded, elements, (value.type for value in given))), type)

    return broadcast(operation, given, body)


def broadcast(operation: mlir.Operation, given: Sequence[Value], body: Callable[..., Value]) -> list[Value]:
    """The operation's result, as `body` of the stored elements of `given`. Even a dynamic size of 1 broadcasts."""
    stored, rank = list(map(tosa.stored, given)), len(given[0].type.shape)
    own = [tensors.sizes(value) for value in stored]
    varying = [[sizes[axis] for sizes in own if sizes[axis] != 1] for axis in range(rank)]
    shape = [_common_size(sizes, operation) for sizes in varying]
    unsure = [axis for axis in range(rank) if len(varying[axis]) > 1 and not is_ours(operation)]
    gathered = [any(value.type.shape[axis] is None for axis in unsure) for value in stored]
    mapped = [_without_ones(value, shape) for value, gathers in zip(stored, gathered, strict=True) if not gathers]

    def element(*elements: Value) -> Value:
        def read(value: Value, sizes: list[Size]) -> Value:
            return tensors.extract(value, *(tensors.loop_index(i).min(size - 1) for i, size in enumerate(sizes)))

        rest = iter(elements)
        triples = zip(stored, own, gathered, strict=True)
        return body(*(read(value, sizes) if gathers else next(rest) for value, sizes, gathers in triples))

    output = tensors.empty(shape, tosa.stored_type(Type.of(operation.result.type)).element), AXES[:rank]
    return [tosa.as_result(tensors.generic(mapped, output, element), operation.result)]


def _common_size(sizes: Sequence[Size], operation: mlir.Operation) -> Size:
    static = [size for size in sizes if isinstance(size, int)]
    if len(sizes) < 2 or is_ours(operation):
        return [*static, *sizes, 1][0]
    dynamic = tensors.dynamic(sizes)
    common = static[0] if static else functools.reduce(lambda first, other: select(first.eq(1), other, first), dynamic)
    for size in dynamic:
        tosa.require_sizes(size.eq(common) | size.eq(1), operation)
    return common


def _without_ones(value: Value, shape: Sequence[Size]) -> tuple[Value, str]:
    """A tensor without the axes along which it broadcasts, and the letters of those that are left."""
    kept = [axis for axis, size in enumerate(value.type.shape) if size != 1 or shape[axis] == 1]
    if len(kept) < len(shape):
        value = reshaped(value, [tensors.dim(value, axis) for axis in kept])
    return value, "".join(AXES[axis] for axis in kept)


def require_none(values: Value, is_bad: Callable[[Value], Value], operation: mlir.Operation, cause: str) -> None:
    """A check of a tensor's stored elements, on each call."""
    letters, fine = AXES[: len(values.type.shape)], tensors.full((), 0, I32)
    found = tensors.generic([(values, letters)], (fine, ""), lambda x, so_far: so_far.max(is_bad(x).to(I32)))
    message = str(Diagnostic(origin(operation), f"{cause}; check the inputs' values"))
    control.require(tensors.extract(found).eq(0), message)
