"""Turns each described op into a call of its kernel's function."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from scaledmm.core.options import Options
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, function_of, origin, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Site
from scaledmm.kernels.selection import choose
from scaledmm.lowering import entry_points
from scaledmm.lowering.binding import cached, grouped_matmul, layers, matmul
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops import registry

# Each checks sizes, repacks constants, and gives the result of a call of the kernel.
BINDERS: Mapping[registry.Op, Callable[[Binding], Value]] = {
    registry.MATMUL: matmul.bind,
    registry.GROUPED_MATMUL: grouped_matmul.bind,
    **dict.fromkeys(registry.CACHED, cached.bind),
    registry.ATTENTION: layers.bind_attention,
    registry.CONVOLUTION: layers.bind_convolution,
    registry.BATCHED_MATMUL: layers.bind_batched_matmul,
    registry.NORMALISATION: layers.bind,
}


def bind_kernels(program: Program, options: Options) -> None:
    choice_for = functools.cache(lambda description: choose(description, options))
    functions: dict[registry.Op, dict[object, mlir.Operation]] = defaultdict(dict)
    found = [(each, function_of(each), each.name) for each in dialect.described_operations(program)]
    totals, uses, built = Counter(use[1:] for use in found), Counter[tuple[str, str]](), dict[Any, Any]()
    for operation, entry, name in found:
        op, number = registry.BY_IR_NAME[name], uses[entry, name]
        description, given = dialect.description_of(operation), dialect.arguments_of(operation)
        site = Site(operation, entry_points.expected_rows(program, entry), number + 1 == totals[entry, name], built)
        how = choice_for(description), functions[op], site
        with before(operation):
            result = BINDERS[op](Binding(program, options, description, given, origin(operation), *how))
            replace(operation, [_as_type(result, operation.result.type)])
        uses[entry, name] += 1
    erase_dead(program)


def chosen_kernels(program: Program, options: Options) -> list[dict[str, Any]]:
    """A row for each described op, which a compiled folder keeps for `inspect`."""
    summary = functools.cache(lambda description: description.summary() | choose(description, options).summary())
    return [
        {
            "op": registry.BY_IR_NAME[each.name].name,
            **({"function": function_of(each)} if len(program.functions) > 1 else {}),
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
