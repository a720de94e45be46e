"""Ordinary ATen calls that are ops of the registry. Each becomes its description where the target has a kernel for it.

A description's arguments are the call's tensors, in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scaledmm.core.options import Options
from scaledmm.formats.dtypes import BOOL, F32, HIGH_PRECISION
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, before, replace
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import tensor_operands
from scaledmm.kernels.selection import is_tuned
from scaledmm.ops.attention import Attention
from scaledmm.ops.batched_matmul import BatchedMatmul
from scaledmm.ops.convolution import Convolution, MaxPooling, Window
from scaledmm.ops.description import Argument, Description
from scaledmm.ops.normalisation import Normalisation

_LONGEST_NORM = 16384  # the kernel sums a row in float32, which would drift on a longer one


def describe_layers(program: Program, options: Options) -> None:
    describe_all(program, lambda call: tuned(call, options))


def describe_all(program: Program, describe: Callable[[TorchCall], Description | None]) -> None:
    for operation in program.operations():
        if operation.name.startswith("torch.aten.") and (description := describe(TorchCall.of(operation))):
            arguments = dict(zip(description.arguments, tensor_operands(operation), strict=True))
            with before(operation):
                replace(operation, [dialect.described(description, arguments, operation.result.type)])


def recognised(call: TorchCall) -> Description | None:
    if len(call.results) != 1 or any(0 in tensor.shape or tensor.dtype is None for tensor in call.tensors):
        return None
    return attention(call) or convolution(call) or max_pooling(call) or batched_matmul(call) or normalisation(call)


def tuned(call: TorchCall, options: Options) -> Description | None:
    description = recognised(call)
    return description if description and is_tuned(description, options) else None


def attention(call: TorchCall) -> Attention | None:
    if call.name != "aten.scaled_dot_product_attention":
        return None
    query, key, value, mask, dropout, causal, scale, _ = call.arguments
    if not _share_a_float(query, key, value) or dropout != 0 or ... in (mask, causal, scale):
        return None
    if min(len(tensor.shape) for tensor in call.tensors) < 2 or None in (query.shape[-1], value.shape[-1]):
        return None
    if mask and (
        mask.dtype not in (BOOL, *HIGH_PRECISION) or not _broadcasts(mask.shape, (*query.shape[:-1], key.shape[-2]))
    ):
        return None
    if key.shape[-1] != query.shape[-1] or not all(_serves(each.shape[:-2], query.shape[:-2]) for each in (key, value)):
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return Attention(
        query.dtype, query.shape, key.shape, value.shape, scale, mask and Argument(mask.dtype, mask.shape), bool(causal)
    )


def convolution(call: TorchCall) -> Convolution | None:
    if call.name != "aten.convolution":
        return None
    x, weight, bias, *steps, transposed, _, groups = call.arguments
    if not _share_a_float(*call.inputs) or transposed is not False or len(x.shape) not in (3, 4):
        return None
    if any(axes is ... or ... in axes or len(axes) != len(x.shape) - 2 for axes in steps) or ... in (bias, groups):
        return None
    if None in weight.shape or len(weight.shape) != len(x.shape) or x.shape[1] != weight.shape[1] * groups:
        return None
    windows = tuple(map(Window, weight.shape[2:], *steps))
    return Convolution(x.dtype, x.shape, weight.shape[0], windows, groups, bias is not None)


def max_pooling(call: TorchCall) -> MaxPooling | None:
    if call.name != "aten.max_pool2d":
        return None
    x, size, stride, padding, dilation, ceil_mode = call.arguments
    given = [each if isinstance(each, list) else [each] for each in (size, stride or size, padding, dilation)]
    if not _share_a_float(x) or len(x.shape) != 4 or ceil_mode is not False:
        return None
    if any(... in axes or len(axes) not in (1, 2) for axes in given):
        return None
    return MaxPooling(x.dtype, x.shape, tuple(map(Window, *((axes * 2)[:2] for axes in given))))


def batched_matmul(call: TorchCall) -> BatchedMatmul | None:
    if call.name != "aten.bmm" or not _share_a_float(*call.tensors) or {len(x.shape) for x in call.tensors} != {3}:
        return None
    a, b = call.arguments
    return BatchedMatmul(a.dtype, a.shape[0] or b.shape[0], a.shape[1], b.shape[2], a.shape[2] or b.shape[1])


def normalisation(call: TorchCall) -> Normalisation | None:
    if call.name not in ("aten.layer_norm", "aten.softmax.int", "aten._softmax") or ... in call.arguments:
        return None
    x, axes, *rest = call.arguments
    result = call.results[0].dtype
    if not _share_a_float(x) or result not in (x.dtype, F32) or not x.shape:
        return None
    if call.name != "aten.layer_norm":
        return Normalisation("softmax", x.dtype, result, x.shape) if axes in (-1, len(x.shape) - 1) else None
    if (x.shape[-1] or 0) > _LONGEST_NORM:
        return None
    affine = [tensor and tensor.dtype for tensor in rest[:2]]
    if axes != [x.shape[-1]] or not all(
        each.dtype in HIGH_PRECISION and each.shape == x.shape[-1:] for each in call.inputs[1:]
    ):
        return None
    return Normalisation("layer_norm", x.dtype, result, x.shape, float(rest[2]), *affine)


def _share_a_float(*tensors: Any) -> bool:
    return tensors[0].dtype in HIGH_PRECISION and all(tensor.dtype == tensors[0].dtype for tensor in tensors)


def _broadcasts(shape: Shape, whole: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(own in (1, size) for own, size in pairs)


def _serves(stack: Shape, whole: Shape) -> bool:
    """Whether a stack of keys or values broadcasts to the queries', but for heads that form whole groups."""
    grouped = stack and whole and stack[-1] and whole[-1] and whole[-1] % stack[-1] == 0
    return _broadcasts((*stack[:-1], 1) if grouped else stack, whole)
