"""Lowers `scaledmm.attend`, the attention of a checkpoint, with a KV cache that stays in the runtime."""

from __future__ import annotations

from typing import Any

from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import OPAQUE, literal, name_of
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import INDEX, Type, tensor
from scaledmm.ir.values import Value, create, emit, scalar_attribute
from scaledmm.lowering.attention.call import Arguments, Attention, Form
from scaledmm.lowering.attention.cpu import cpu_form
from scaledmm.lowering.attention.plain import plain_form
from scaledmm.options import Options

_TENSORS = 6  # query, key, value, cos, sin and the position; the literals follow


def lower_attention(program: Program, options: Options) -> None:
    calls = [call for call in program.operations(OPAQUE) if name_of(call) == dialect.ATTEND]
    functions: dict[Attention, mlir.Operation] = {}
    for layer, call in enumerate(calls):
        attention = _read(call)
        tuned = options.target.backend == "cpu" and options.kernels == "tuned"
        form = cpu_form(attention, options.target) if tuned else plain_form(attention)
        with before(call):
            inputs = [to_builtin(value) for value in operands(call)[:_TENSORS]]
            if layer == 0:
                _claim_positions(inputs[-1], tensors.dim(inputs[0], 0), attention.context)
            type = tensor(form.cache_shape, attention.dtype)
            caches = [_Global(f"scaledmm_{part}_{layer}", type, _uninitialised(type)) for part in ("keys", "values")]
            arguments = Arguments._make([*inputs, *(cache.load() for cache in caches)])
            if attention not in functions:
                functions[attention] = _define(f"scaledmm_attention_{len(functions)}", form, arguments)
            result, *updated = control.call(functions[attention], arguments)
            for cache, value in zip(caches, updated, strict=True):
                cache.store(value)
            replace(call, [from_builtin(result, call.result.type)])


def _read(call: mlir.Operation) -> Attention:
    types: list[Any] = [TorchTensor.of(value.raw.type) for value in operands(call)[:_TENSORS]]
    query, key, _, cos, _, _ = types
    context, width = cos.shape
    literals: list[Any] = [literal(value) for value in operands(call)[_TENSORS:]]
    return Attention(query.dtype, query.shape[1] // width, key.shape[1] // width, width, context, *literals)


def _claim_positions(given: Value, tokens: tensors.Size, context: int) -> None:
    """Checks that no call reads an unfilled position or writes past the end."""
    position = tensors.extract(given, 0).to(INDEX, signed=True)
    filled = _Global("scaledmm_filled", INDEX, scalar_attribute(0, INDEX))
    control.require((position >= 0) & (position <= filled.load()), "position must be from 0 to the tokens given so far")
    control.require(position + tokens <= context, f"the tokens do not fit in the context of {context}")
    filled.store(position + tokens)


def _define(symbol: str, form: Form, arguments: Arguments) -> mlir.Operation:
    types = [value.type for value in arguments]
    return control.function(symbol, types, lambda *values: form.build(symbol, Arguments(*values)))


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
