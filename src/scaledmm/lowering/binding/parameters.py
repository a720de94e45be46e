"""Turns weights into IREE's named parameters, and state into mutable globals that start from them."""

from __future__ import annotations

import re

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, InputError
from scaledmm.importer.dialect.entry_point import spec_of_type
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import fill_region
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import attribute, create, emit

_SCOPE = "model"


def bind_weights(program: Program, options: Options) -> None:
    """Also drops the weights that nothing reads, such as those that were repacked."""
    erase_dead(program)
    symbols: dict[str, mlir.Attribute] = {}
    declared = dialect.declared_state(program)
    for operation in program.operations(dialect.WEIGHT, dialect.STATE_LOAD, dialect.STATE_STORE):
        name, stores = operation.attributes["name"].value, operation.name == dialect.STATE_STORE
        if name not in program.weights:
            raise InputError(f"the IR refers to a weight {name!r} that it does not hold; compile the exported program")
        type = _builtin_type(operation.operands[0].type if stores else operation.result.type)
        state = declared.get(name)
        if (state and _builtin_type(state)) != (None if operation.name == dialect.WEIGHT else type):
            fault = (
                f"{name!r} is not declared as {operation.name} uses it; only state has a {dialect.STATE} of its type"
            )
            raise InputError(str(Diagnostic(origin(operation), fault)))
        if name not in symbols and 0 not in type.shape:
            symbol = f"scaledmm_weight_{len(symbols)}"
            with mlir.InsertionPoint.at_block_begin(program.module.body):
                maps_file = options.target.backend in ("cpu", "vulkan")
                symbols[name] = _declare_state(symbol, name, type, maps_file) if state else _declare(symbol, name, type)
        with before(operation):
            if stores:
                if name in symbols:
                    create("util.global.store", [to_builtin(operands(operation)[0])], **{"global": symbols[name]})
                operation.erase()
            elif name in symbols:
                value = emit("util.global.load", [], type, **{"global": symbols[name]})
                replace(operation, [from_builtin(value, operation.result.type)])
            else:
                value = tensors.empty(program.weights[name].shape, type.element)
                replace(operation, [from_builtin(value, operation.result.type)])
    program.weights = {_key(name): program.weights[name] for name in symbols}
    program.state = tuple(spec_of_type(name, type) for name, type in declared.items())
    for declaration in program.at_top(dialect.STATE):
        declaration.erase()


def _key(name: str) -> str:
    """IREE compares the names in a safetensors header without undoing JSON's escapes, so a key needs none."""
    return re.sub(r'["\\%\x00-\x1f\x7f]|^_(?=_metadata__$)', lambda match: f"%{ord(match[0]):02X}", name)


def _parameter(name: str, type: Type) -> mlir.Attribute:
    return mlir.Attribute.parse(f"#flow.parameter.named<{attribute(_SCOPE)}::{attribute(_key(name))}> : {type}")


def _declare(symbol: str, name: str, type: Type) -> mlir.Attribute:
    create("util.global", sym_name=symbol, type=type, initial_value=_parameter(name, type), sym_visibility="private")
    return mlir.FlatSymbolRefAttr.get(symbol)


def _declare_state(symbol: str, name: str, type: Type, maps_file: bool) -> mlir.Attribute:
    """A device that maps the file of weights cannot write to it, so its state starts as a copy.

    State is public. IREE would replace a private global by the one value that is stored to it, ignoring its first.
    """
    state, first = mlir.FlatSymbolRefAttr.get(symbol), {} if maps_file else {"initial_value": _parameter(name, type)}
    create("util.global", sym_name=symbol, type=type, is_mutable=mlir.UnitAttr.get(), **first)
    if maps_file:
        stored = _declare(f"{symbol}_first", name, type)

        def initialise() -> None:
            value = tensors.copied(emit("util.global.load", [], type, **{"global": stored}))
            create("util.global.store", [value], **{"global": state})

        initializer = create("util.initializer", regions=1, function_type=mlir.FunctionType.get([], []))
        fill_region(initializer.regions[0], [], initialise, "util.return")
    return state


def _builtin_type(type: mlir.Type) -> Type:
    torch_type = TorchTensor.of(type)
    if torch_type is None:
        return Type.of(type)
    assert torch_type.shape is not None and torch_type.dtype is not None
    return tensor(torch_type.shape, torch_type.dtype)
