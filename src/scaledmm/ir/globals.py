"""Tensors that the runtime keeps between calls, and that no file holds."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import I1, I32, INDEX, Type
from scaledmm.ir.values import Value, as_value, create, emit, scalar_attribute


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


def from_threads(name: str, compute: Callable[[Value], Value]) -> Value:
    """An index that follows from how many threads run a dispatch on a CPU. It is computed once, at load.

    IREE still reuses a command buffer that has it in a grid, but not as an operand or after any arithmetic.
    """
    symbol = {"global": mlir.FlatSymbolRefAttr.get(name)}

    def ask() -> None:
        device = emit("hal.devices.get", [as_value(0)], mlir.Type.parse("!hal.device"))
        key = {"category": "hal.dispatch", "key": "concurrency", "default_value": scalar_attribute(1, I32)}
        count = Value(create("hal.device.query", [device], [I1, I32], **key).results[1])
        create("util.global.store", [compute(count.max(1).to(INDEX))], **symbol)

    if not control.is_defined(name):
        with control.at_module_level():
            create("util.global", sym_name=name, type=INDEX, sym_visibility="private")
            initializer = create("util.initializer", regions=1, function_type=mlir.FunctionType.get([], []))
        control.fill_region(initializer.regions[0], [], ask, "util.return")
    return emit("util.global.load", [], INDEX, **symbol, is_immutable=None)
