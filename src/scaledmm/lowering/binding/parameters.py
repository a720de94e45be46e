"""Turns weights into IREE's named parameters, and state into mutable globals that start from them."""

from __future__ import annotations

import re

from scaledmm.errors import InputError
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import attribute, create, emit

_SCOPE = "model"


def bind_weights(program: Program) -> None:
    """Also drops the weights that nothing reads, such as those that were repacked."""
    erase_dead(program)
    symbols: dict[str, mlir.Attribute] = {}
    for operation in program.operations(dialect.WEIGHT, dialect.STATE_LOAD, dialect.STATE_STORE):
        name, stores = operation.attributes["name"].value, operation.name == dialect.STATE_STORE
        if name not in program.weights:
            raise InputError(f"the IR refers to a weight {name!r} that it does not hold; compile the exported program")
        type = _builtin_type(operation.operands[0].type if stores else operation.result.type)
        if name not in symbols and 0 not in type.shape:
            symbols[name] = _declare(program, f"scaledmm_weight_{len(symbols)}", name, type, operation.name)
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


def _key(name: str) -> str:
    """IREE compares the names in a safetensors header without undoing JSON's escapes, so a key needs none."""
    return re.sub(r'["\\%\x00-\x1f\x7f]|^_(?=_metadata__$)', lambda match: f"%{ord(match[0]):02X}", name)


def _declare(program: Program, symbol: str, name: str, type: Type, access: str) -> mlir.Attribute:
    parameter = mlir.Attribute.parse(f"#flow.parameter.named<{attribute(_SCOPE)}::{attribute(_key(name))}> : {type}")
    # State is public. IREE would replace a private global by the one value that is stored to it, ignoring its first.
    kind = {"sym_visibility": "private"} if access == dialect.WEIGHT else {"is_mutable": mlir.UnitAttr.get()}
    with mlir.InsertionPoint.at_block_begin(program.module.body):
        create("util.global", sym_name=symbol, type=type, initial_value=parameter, **kind)
    return mlir.FlatSymbolRefAttr.get(symbol)


def _builtin_type(type: mlir.Type) -> Type:
    torch_type = TorchTensor.of(type)
    if torch_type is None:
        return Type.of(type)
    assert torch_type.shape is not None and torch_type.dtype is not None
    return tensor(torch_type.shape, torch_type.dtype)
