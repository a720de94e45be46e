"""Brings a matmul's operands into the form that its kernel takes: checked, quantised and repacked."""

from __future__ import annotations

import math

from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Packing
from scaledmm.kernels.quantise.tensors import with_quantised_operands
from scaledmm.lowering.binding import pieces
from scaledmm.lowering.binding.sizes import require_size
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops.matmul import Matmul, Role

Arguments = dict[Role, Value]


def bind(binding: Binding) -> Value:
    matmul, given, choice, arguments = binding.description, binding.given, binding.choice, checked(binding)
    if matmul.dynamic_k and not matmul.is_empty:
        return pieces.product(matmul, arguments, 0, _k(matmul, arguments), binding.call)
    if choice.computes != matmul:
        arguments = with_quantised_operands(matmul, arguments)
    if choice.kernel.packing:
        arguments[Role.B] = packed(binding.program, matmul, given, choice.kernel.packing)
        arguments.pop(Role.B_SCALE, None)
    return binding.call(arguments)[0]


def _k(matmul: Matmul, arguments: Arguments) -> tensors.Size:
    return tensors.dim(arguments[Role.A], 1) * matmul.a.element.per_byte if matmul.dynamic_k else matmul.k


def checked(binding: Binding) -> Arguments:
    """The arguments in the kernel's shapes. A size that the verifier could not know is checked on each call."""
    matmul, where = binding.description, binding.where
    given = {role: to_builtin(value) for role, value in binding.given.items()}
    m = tensors.dim(given[Role.A], 0) if matmul.m is None else matmul.m
    n = tensors.dim(given[Role.B], 0) if matmul.n is None else matmul.n
    arguments, k = {}, _k(matmul, given)
    if matmul.dynamic_k:
        require_size(tensors.dim(given[Role.B], 1), tensors.dim(given[Role.A], 1), where, "a and b must have one K")
    for role, argument in matmul.arguments.items():
        value, type = given[role], tensor(argument.shape, argument.dtype)
        rows, scale = m if role.of_a else n, matmul.operand(role).scale
        if role in (Role.A, Role.B):
            for axis, size in enumerate(argument.shape):
                if size is not None:
                    require_size(tensors.dim(value, axis), size, where, f"axis {axis} of {role} must be {size}")
        else:
            count = argument.shape[0] or (rows if role is Role.BIAS or scale is None else scale.size(rows, k))
            found = math.prod(tensors.sizes(value))
            require_size(found, count, where, f"{role} has the wrong number of elements for the operands' sizes")
            value = tensors.reshape(value, [count])
        arguments[role] = tensors.cast(value, type)
    require_addressable(binding, tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 0), matmul.k)
    return arguments


def require_addressable(binding: Binding, m: tensors.Size, n: tensors.Size, k: int) -> None:
    """IREE's GPU kernels index with 32 bits. The others are spared a check that would split their command buffer."""
    narrow = binding.options.target.backend != "cpu" and not binding.choice.kernel.wide_indices
    for name, count in ("M x K", m * k), ("N x K", n * k), ("M x N", m * n):
        fault = Diagnostic(binding.where, f"{name} must be under 2^31 elements; split the matmul, or the batch")
        if isinstance(count, int) and count >= 2**31:
            raise UnsupportedProgramError(fault)
        if isinstance(count, Value) and narrow:
            control.require(count < 2**31, str(fault))


def packed(program: Program, matmul: Matmul, given: Arguments, packing: Packing) -> Value:
    names = [str(dialect.weight_name(given[role])) for role in (Role.B, Role.B_SCALE) if role in given]
    elements, *scales = (program.weights[name] for name in names)

    def load() -> Array:
        return packing.pack(elements.load(), scales[0].load().reshape(-1) if scales else None)

    scale = matmul.b.scale
    reading = [f"{scale.block_rows}x{scale.block_k}.{scale.layout.name}"] if scale else []
    name = "+".join([*names, *reading, packing.name])
    program.weights[name] = Weight(dtypes.U8, (packing.nbytes,), load)
    return dialect.weight(name, tensor((packing.nbytes,), dtypes.U8))
