"""`scaledmm.attend`, the attention of a checkpoint, as a description."""

from __future__ import annotations

from typing import Any

from scaledmm.core.options import Options
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import OPAQUE, literal, name_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.lowering.binding.kernels import bind_kernels
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.registry import CACHED_ATTENTION

_TENSORS = 6  # query, key, value, cos, sin and the position; the literals follow


def describe_cached_attention(program: Program) -> None:
    for call in program.operations(OPAQUE):
        if name_of(call) in CACHED_ATTENTION.torch_ops:
            tensors = operands(call)[:_TENSORS]
            types: list[Any] = [TorchTensor.of(value.raw.type) for value in tensors]
            query, key, _, cos, _, _ = types
            context, head_dim = cos.shape
            literals: list[Any] = [literal(value) for value in operands(call)[_TENSORS:]]
            heads = query.shape[1] // head_dim, key.shape[1] // head_dim
            attention = CachedAttention(query.dtype, *heads, head_dim, context, *literals)
            with before(call):
                arguments = dict(zip(attention.arguments, tensors, strict=True))
                replace(call, [dialect.described(attention, arguments, call.result.type)])


def lower_attention(program: Program, options: Options) -> None:
    describe_cached_attention(program)
    bind_kernels(program, options, [CACHED_ATTENTION])
