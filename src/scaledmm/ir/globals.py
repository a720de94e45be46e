"""Tensors that the runtime keeps between calls, and that no file holds."""

from __future__ import annotations

from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, create, emit


class Global:
    """Unless it is zeroed, it starts as any bits, and on a CPU its pages take memory only once they are written."""

    def __init__(self, name: str, type: Type, zeroed: bool = False) -> None:
        self._type, self._symbol = type, {"global": mlir.FlatSymbolRefAttr.get(name)}
        initial = mlir.Attribute.parse(f"{'dense<0>' if zeroed else '#util.uninitialized'} : {type}")
        attributes = {"sym_visibility": "private", "is_mutable": mlir.UnitAttr.get(), "initial_value": initial}
        if control.is_defined(name):  # for another use
            return
        with control.at_module_level():
            create("util.global", sym_name=name, type=type, **attributes)

    def load(self) -> Value:
        return emit("util.global.load", [], self._type, **self._symbol)

    def store(self, value: Value) -> None:
        create("util.global.store", [value], **self._symbol)
