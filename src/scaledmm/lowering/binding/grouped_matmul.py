"""Brings a grouped matmul's operands into the form that its kernel takes, and checks its offsets."""

from __future__ import annotations

import math

from scaledmm.ir import tensors
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.lowering.binding.kernels import Binding
from scaledmm.lowering.binding.matmul import packed, require_size
from scaledmm.ops.grouped_matmul import GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role


def bind(binding: Binding) -> Value:
    grouped, packing = binding.description, binding.choice.kernel.packing
    arguments = _checked(grouped, binding)
    if packing:
        arguments[Role.B] = packed(binding.program, grouped.matmul, binding.given, packing)
        arguments.pop(Role.B_SCALE, None)
    return binding.call(arguments)[0]


def _checked(grouped: GroupedMatmul, binding: Binding) -> dict[GroupedRole, Value]:
    """The arguments in the kernel's shapes. A size that only a call tells is checked on each call."""
    arguments: dict[GroupedRole, Value] = {}
    for role, argument in grouped.arguments.items():
        value = to_builtin(binding.given[role])
        if len(argument.shape) == 1:
            value = tensors.reshape(value, [math.prod(tensors.sizes(value))])
        for found, size in zip(tensors.sizes(value), argument.shape, strict=True):
            if size is not None:
                require_size(found, size, binding.where, f"{role} has the wrong size for the other operands")
        shape = [found if size is None else size for found, size in zip(value.type.shape, argument.shape, strict=True)]
        arguments[role] = tensors.cast(value, tensor(tuple(shape), argument.dtype))
    return arguments
