"""Gives each attention of a checkpoint its KV cache, which stays in the runtime."""

from __future__ import annotations

from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import INDEX, Type, tensor
from scaledmm.ir.values import Value, create, emit, scalar_attribute
from scaledmm.lowering.binding.kernels import Binding


def bind(binding: Binding) -> Value:
    attention = binding.description
    arguments = {name: to_builtin(value) for name, value in binding.given.items()}
    if binding.number == 0:
        _claim_positions(arguments["position"], tensors.dim(arguments["query"], 0), attention.context)
    types = {name: tensor(cache.shape, cache.dtype) for name, cache in binding.choice.kernel.state.items()}
    caches = {
        name: _Global(f"scaledmm_{name}_{binding.number}", type, _uninitialised(type)) for name, type in types.items()
    }
    result, *updated = binding.call(arguments | {name: cache.load() for name, cache in caches.items()})
    for cache, value in zip(caches.values(), updated, strict=True):
        cache.store(value)
    return result


def _claim_positions(given: Value, tokens: tensors.Size, context: int) -> None:
    """Checks that no call reads an unfilled position or writes past the end."""
    position = tensors.extract(given, 0).to(INDEX, signed=True)
    filled = _Global("scaledmm_filled", INDEX, scalar_attribute(0, INDEX))
    control.require((position >= 0) & (position <= filled.load()), "position must be from 0 to the tokens given so far")
    control.require(position + tokens <= context, f"the tokens do not fit in the context of {context}")
    filled.store(position + tokens)


def _uninitialised(type: Type) -> mlir.Attribute:
    """Nothing is stored for it, and on a CPU its pages take memory only once they are written."""
    return mlir.Attribute.parse(f"#util.uninitialized : {type}")


class _Global:
    """A value that the runtime keeps between calls."""

    def __init__(self, name: str, type: Type, initial: mlir.Attribute) -> None:
        self._type, self._symbol = type, {"global": mlir.FlatSymbolRefAttr.get(name)}
        attributes = {"sym_visibility": "private", "is_mutable": mlir.UnitAttr.get(), "initial_value": initial}
        with control.at_module_level():
            create("util.global", sym_name=name, type=type, **attributes)

    def load(self) -> Value:
        return emit("util.global.load", [], self._type, **self._symbol)

    def store(self, value: Value) -> None:
        create("util.global.store", [value], **self._symbol)
