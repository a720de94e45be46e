"""Computing on the stored elements of Torch tensors, in place of a Torch operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from scaledmm.errors import Diagnostic
from scaledmm.formats.dtypes import BOOL, F32, F64, I32, I64, DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import enclosing_function, require
from scaledmm.ir.program import origin, wrap_result
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import STRICT_SHAPES, dtype_of, integer, literal, shape_of, tensor_type, torch_int
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import INDEX, Type
from scaledmm.ir.values import Value, as_value, constant, emit, select
from scaledmm.lowering.torch.transcendental import bits_of, scaled, split

SCALARS = {"!torch.bool": BOOL, "!torch.int": I64, "!torch.float": F64}


def type_of(value: Value) -> DType:
    """Of a Torch tensor or number."""
    return dtype_of(value) or SCALARS[str(value.raw.type)]


def computing_type(dtype: DType) -> DType:
    """Eager computes in at least 32 bits."""
    return dtype if dtype in (F64, I64) else F32 if dtype.encoding else I32


def number(value: Value, wanted: DType | None = None) -> tuple[Value, DType]:
    """A Torch number as a builtin one. Some devices have no float64, so it is a float32 if `wanted` computes in it."""
    dtype, known = type_of(value), literal(value)
    given = F32 if dtype != BOOL and wanted and computing_type(wanted) == F32 else dtype
    if known is not None:
        return constant(known, Type(given.storage)), given
    builtin = emit(f"torch_c.to_{dtype.storage}", [value], Type(dtype.storage))
    return _narrowed(builtin) if (dtype, given) == (F64, F32) else builtin.to(Type(given.storage), signed=True), given


def _narrowed(x: Value) -> Value:
    """On the bits, since IREE's host code cannot convert a float64."""
    significand, exponent = split(x)
    size = scaled(significand.to(Type(F32.storage), signed=True), exponent.max(-250).min(250))
    return select(x.ne(x), math.nan, select(bits_of(x) < 0, size * -1.0, size))


def size(value: Value) -> tensors.Size:
    """A Torch integer as a size."""
    known = integer(value)
    return number(value)[0].to(INDEX, signed=True) if known is None else known


def axis_of(dim: Value, tensor: Value) -> int:
    """Counted from the start. A 0-d tensor has axis 0, as in eager."""
    known = integer(dim)
    assert known is not None
    return known % max(1, len(shape_of(tensor)))


def pointwise(inputs: Sequence[Value], shape: Shape, dtype: DType, body: Callable[..., Value]) -> Value:
    """The Torch tensor of `body` on each stored element of `inputs`, which broadcast to `shape`."""
    indexed = [_without_broadcast_axes(value, shape) for value in inputs]
    sizes = [_common_size(indexed, axis, size) for axis, size in zip(AXES, shape, strict=False)]
    output = tensors.empty(sizes, Type(dtype.storage)), AXES[: len(shape)]
    result = tensors.generic(indexed, output, lambda *elements: body(*elements[:-1]))
    return from_builtin(result, tensor_type(shape, dtype))


def _without_broadcast_axes(value: Value, shape: Shape) -> tuple[Value, str]:
    own, dtype = list(shape_of(value)), type_of(value)
    missing = len(shape) - len(own)
    axes = list(AXES[missing : len(shape)])
    for axis in reversed(range(len(own))):
        if own[axis] == 1 and shape[missing + axis] != 1:
            del own[axis], axes[axis]
            value = emit("torch.aten.squeeze.dim", [value, torch_int(axis)], tensor_type(tuple(own), dtype))
    return to_builtin(value), "".join(axes)


def _common_size(indexed: Sequence[tuple[Value, str]], axis: str, static: int | None) -> tensors.Size:
    sizes = [tensors.dim(value, axes.index(axis)) for value, axes in indexed if axis in axes]
    common = as_value(sizes[0] if sizes else 1) if static is None else static
    for other in sizes:
        if other is not common and tensors.dynamic([other, common]):
            require_of_sizes(lambda other=other: as_value(other).eq(common))
    return common


def require_of_sizes(condition: Callable[..., Value]) -> None:
    """Checks on each call what export's guards would. A file has none, and a misfit would be read out of bounds."""
    point = mlir.InsertionPoint.current
    if STRICT_SHAPES not in enclosing_function().attributes:
        message = "the dynamic sizes of this op's operands do not match"
        require(condition(), str(Diagnostic(origin(point.ref_operation.operation), message)))


def retype(result: Value, dtype: DType, restore: Callable[[Value], Value]) -> None:
    """Makes an operation yield `dtype`. Its users get `restore` of that."""
    result.raw.set_type(tensor_type(shape_of(result), dtype))
    wrap_result(result.raw.owner.operation, restore, result.raw.result_number)
