"""Turns each described op into a call of its kernel's function."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scaledmm.core.options import Options
from scaledmm.errors import Origin
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, origin, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.selection import Choice, choose
from scaledmm.ops import registry


@dataclass(frozen=True)
class Binding:
    """One use of an op, as its record's `bind` gets it."""

    program: Program
    options: Options
    description: Any
    given: dict[Any, Value]  # the op's operands
    where: Origin
    number: int  # how many uses of this op come before it
    choice: Choice
    functions: dict[object, mlir.Operation]  # of this op, so far

    def call(self, arguments: Mapping[Any, Value]) -> list[Value]:
        """Calls the kernel's function, which is defined on its first use."""
        kernel, types = self.choice.kernel, tuple(value.type for value in arguments.values())
        if (key := (self.choice.computes, types)) not in self.functions:
            symbol = f"scaledmm_{registry.of_description(self.description).name}_{len(self.functions)}"
            self.functions[key] = control.function(
                symbol, types, lambda *values: kernel.build(symbol, dict(zip(arguments, values, strict=True)))
            )
        return control.call(self.functions[key], list(arguments.values()))


def bind_kernels(program: Program, options: Options, ops: Sequence[registry.Op] = registry.OPS) -> None:
    """Also notes a row for each use, which a compiled folder keeps for `inspect`."""
    choice_for = functools.cache(lambda description: choose(description, options))
    functions: dict[registry.Op, dict[object, mlir.Operation]] = defaultdict(dict)
    uses = dict.fromkeys(ops, 0)
    for operation in program.operations(*(op.ir_name for op in ops)):
        op, where = registry.BY_IR_NAME[operation.name], origin(operation)
        description, given = dialect.description_of(operation), dialect.arguments_of(operation)
        choice = choice_for(description)
        program.calls.append({"op": op.name, "layer": where.layer, **description.summary(), **choice.summary()})
        with before(operation):
            result = op.bind(Binding(program, options, description, given, where, uses[op], choice, functions[op]))
            replace(operation, [_as_type(result, operation.result.type)])
        uses[op] += 1
    erase_dead(program)


def _as_type(result: Value, type: mlir.Type) -> Value:
    torch_type = TorchTensor.of(type)
    shape = Type.of(type).shape if torch_type is None else torch_type.shape
    assert shape is not None
    return from_builtin(tensors.cast(result, tensor(shape, result.type.element)), type)
