"""Calls the kernels of attention, convolutions, batched matmuls and norms, once their dynamic sizes are checked."""

from __future__ import annotations

from scaledmm.errors import Diagnostic
from scaledmm.ir import control, tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, as_value
from scaledmm.lowering.binding.uses import Binding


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
    for size, window in zip(_sizes(binding, "input")[2:], binding.description.windows, strict=True):
        if isinstance(size, Value):
            _require(binding, size + 2 * window.padding > window.reach, "the padded input is smaller than the filter")
    return bind(binding)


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
