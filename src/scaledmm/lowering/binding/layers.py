"""Calls the kernels of attention, convolutions, batched matmuls and norms, once their dynamic sizes are checked."""

from __future__ import annotations

from scaledmm.errors import Diagnostic
from scaledmm.ir import control, tensors, windows
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, as_value
from scaledmm.lowering.binding.matmul import packed
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops.matmul import Role


def bind(binding: Binding) -> Value:
    types = {name: tensor(each.shape, each.dtype) for name, each in binding.description.arguments.items()}
    return binding.call({name: tensors.cast(to_builtin(value), types[name]) for name, value in binding.given.items()})[
        0
    ]


def bind_attention(binding: Binding) -> Value:
    sizes = {name: binding.description.reordered(name, _sizes(binding, name)) for name in binding.given}
    query, keys = sizes.pop("query"), sizes["key"][-2]
    for name, own in sizes.items():
        whole = (*query[:-1], keys) if name == "mask" else (*query[:-2], keys, own[-1])
        for size, needed in zip(reversed(own), reversed(whole), strict=False):
            if isinstance(size, Value):  # a static size may broadcast, and has been checked
                _require(binding, size.eq(needed), f"the sizes of the {name} do not fit those of the query and the key")
    return bind(binding)


def bind_convolution(binding: Binding) -> Value:
    windows.require_room(binding.description.windows, _sizes(binding, "input")[2:], binding.where)
    return bind(binding)


def bind_quantised_convolution(binding: Binding) -> Value:
    convolution, given, packing = binding.description, binding.given, binding.choice.kernel.packing
    assert packing is not None
    windows.require_room(convolution.patches.windows, _sizes(binding, Role.A)[1:3], binding.where)
    arguments = {role: to_builtin(value) for role, value in given.items() if role is not Role.B_SCALE}
    arguments[Role.A] = tensors.cast(
        arguments[Role.A], tensor(convolution.patches.image, arguments[Role.A].type.element)
    )
    for role in [role for role in arguments if role not in (Role.A, Role.B)]:
        arguments[role] = tensors.reshape(arguments[role], convolution.arguments[role].shape)
    return binding.call(arguments | {Role.B: packed(binding.program, convolution.matmul, given, packing)})[0]


def bind_batched_matmul(binding: Binding) -> Value:
    a, b = _sizes(binding, "a"), _sizes(binding, "b")
    for first, second in (a[0], b[0]), (a[2], b[1]):
        _require(binding, as_value(first).eq(second), "the sizes of the operands of bmm do not agree")
    return bind(binding)


def _sizes(binding: Binding, name: str) -> list[Size]:
    return tensors.sizes(to_builtin(binding.given[name]))


def _require(binding: Binding, condition: Value, fault: str) -> None:
    """IREE drops the check where it can see that the sizes are one."""
    control.require(condition, str(Diagnostic(binding.where, fault)))
