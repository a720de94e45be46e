"""Copies a tensor that a GPU kernel would meet at an address which its wide loads and stores fault on.

IREE leaves a contiguous slice where it lies, and has a kernel write straight into the tensor that its result joins. A
kernel counts on a tensor being as aligned as its rows, which fails if it is cut from, or joins, one of another shape.
"""

from __future__ import annotations

import math

from scaledmm.core import views
from scaledmm.core.options import Options
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, producer, results, wrap_result
from scaledmm.ir.torch_ops import family, integer
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.ir.views import is_view
from scaledmm.lowering.torch.pointwise import axis_of

_WIDEST = 16  # bytes of one access
_MAY_MOVE_NOTHING = views.SAME_ORDER | views.PERMUTATIONS | {"expand", "to", "_to_copy"}
_CASTS = (tensors.BARRIER, "iree_tensor_ext.bitcast", "tensor.bitcast", "tensor.reshape")
_CUTS = ("slice", "select", "tensor.extract_slice", "flow.tensor.slice")
_JOINS = (
    *("torch.prim.ListConstruct", "slice_scatter", "select_scatter", "constant_pad_nd"),
    *("tensor.concat", "tensor.insert_slice", "tensor.pad", "flow.tensor.update"),
)


def align_operands(program: Program, options: Options) -> None:
    if options.target.backend not in ("cuda", "rocm"):
        return
    for launch in program.operations("flow.dispatch"):
        for index, operand in enumerate(operands(launch)):
            if isinstance(operand.raw.type, mlir.RankedTensorType) and _is_cut_askew(operand):
                with before(launch):
                    launch.operands[index] = tensors.copied(operand).raw
        for index, result in enumerate(results(launch)):
            if _joins_askew(result, _row_alignment(result)):
                wrap_result(launch, tensors.copied, index)


def _kind(operation: mlir.Operation) -> str:
    return family(operation) if operation.name.startswith("torch.aten.") else operation.name


def _keeps_address(operation: mlir.Operation) -> bool:
    return is_view(operation) or _kind(operation) in (*_MAY_MOVE_NOTHING, *_CASTS)


def _row_alignment(value: Value, axis: int = 0, count: int = 1) -> int:
    """Of `count` steps along an axis."""
    found = TorchTensor.of(value.raw.type)
    type = tensor(found.shape, found.dtype) if found and found.shape is not None and found.dtype else value.type
    return math.gcd(count * math.prod(size or 1 for size in type.shape[axis + 1 :]) * max(type.bits // 8, 1), _WIDEST)


def _is_cut_askew(value: Value) -> bool:
    needed = _row_alignment(value)
    while (source := producer(value)) is not None and (_keeps_address(source) or _kind(source) in _CUTS):
        value = operands(source)[0]
        if _kind(source) not in _CUTS:
            needed = max(needed, _row_alignment(value))  # a kernel may have flattened its operand itself
        elif any(_row_alignment(value, axis, start) < needed for axis, start in _starts(source)):
            return True
    return False


def _starts(cut: mlir.Operation) -> list[tuple[int, int]]:
    """Each axis with the position of the cut, which is 1 where it is unknown."""
    if cut.name == "tensor.extract_slice":
        return [(axis, 1 if start < 0 else start) for axis, start in enumerate(cut.attributes["static_offsets"])]
    if cut.name == "flow.tensor.slice":
        return [(0, 1)]
    source, dim, start, *_ = operands(cut)
    known = 0 if producer(start, "torch.constant.none") else integer(start)
    return [(axis_of(dim, source), 1 if known is None or known < 0 else known)]


def _joins_askew(value: Value, needed: int) -> bool:
    for user in (use.owner.operation for use in value.raw.uses):
        if _kind(user) in _JOINS and _row_alignment(value) < needed:
            return True
        if _keeps_address(user) and _joins_askew(results(user)[0], needed):
            return True
    return False
