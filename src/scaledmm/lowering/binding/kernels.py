"""Turns each described op into a call of its kernel's function."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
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
from scaledmm.kernels.kernel import Inline, Site
from scaledmm.kernels.selection import Choice, choose
from scaledmm.lowering import entry_points
from scaledmm.ops import registry


@dataclass(frozen=True)
class Binding:
    """One use of an op, as its record's `bind` gets it."""

    program: Program
    options: Options
    description: Any
    given: dict[Any, Value]  # the op's operands
    where: Origin
    number: int  # how many uses of this op come before it in its entry point
    choice: Choice
    functions: dict[object, mlir.Operation]  # of this op, so far
    site: Site

    def call(self, arguments: Mapping[Any, Value]) -> list[Value]:
        """Calls the kernel's function, which is defined on its first use."""
        kernel, types = self.choice.kernel, tuple(value.type for value in arguments.values())
        if isinstance(build := kernel.build, Inline):
            return build.build(self.site, arguments)
        if (key := (self.choice.computes, types)) not in self.functions:
            symbol = f"scaledmm_{registry.of_description(self.description).name}_{len(self.functions)}"
            self.functions[key] = control.function(
                symbol, types, lambda *values: build(symbol, dict(zip(arguments, values, strict=True)))
            )
        return control.call(self.functions[key], list(arguments.values()))


def bind_kernels(program: Program, options: Options, ops: Sequence[registry.Op] = registry.OPS) -> None:
    choice_for = functools.cache(lambda description: choose(description, options))
    functions: dict[registry.Op, dict[object, mlir.Operation]] = defaultdict(dict)
    found = [(each, entry_points.of(each), each.name) for each in program.operations(*(op.ir_name for op in ops))]
    totals, uses, built = Counter(use[1:] for use in found), Counter[tuple[str, str]](), dict[Any, Any]()
    for operation, entry, name in found:
        op, number = registry.BY_IR_NAME[name], uses[entry, name]
        description, given = dialect.description_of(operation), dialect.arguments_of(operation)
        site = Site(operation, entry_points.expected_rows(entry), number + 1 == totals[entry, name], built)
        how = number, choice_for(description), functions[op], site
        with before(operation):
            result = op.bind(Binding(program, options, description, given, origin(operation), *how))
            replace(operation, [_as_type(result, operation.result.type)])
        uses[entry, name] += 1
    erase_dead(program)


def chosen_kernels(program: Program, options: Options) -> list[dict[str, Any]]:
    """A row for each described op, which a compiled folder keeps for `inspect`."""
    summary = functools.cache(lambda description: description.summary() | choose(description, options).summary())
    return [
        {
            "op": registry.BY_IR_NAME[each.name].name,
            "layer": origin(each).layer,
            **summary(dialect.description_of(each)),
        }
        for each in dialect.described_operations(program)
    ]


def _as_type(result: Value, type: mlir.Type) -> Value:
    torch_type = TorchTensor.of(type)
    shape = Type.of(type).shape if torch_type is None else torch_type.shape
    assert shape is not None
    return from_builtin(tensors.cast(result, tensor(shape, result.type.element)), type)
