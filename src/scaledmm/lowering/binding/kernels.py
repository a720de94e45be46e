"""Turns each described op into a call of its kernel's function."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, InputError
from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, function_of, operands, origin, replace, results
from scaledmm.ir.torch_types import TorchTensor, from_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.kernel import Site
from scaledmm.kernels.selection import Choice, as_written, choose
from scaledmm.kernels.tosa import boundary
from scaledmm.lowering import entry_points
from scaledmm.lowering.binding import cached, grouped_matmul, layers, matmul, norms
from scaledmm.lowering.binding.uses import Binding
from scaledmm.lowering.tosa_calls import erase_unused_functions
from scaledmm.ops import registry
from scaledmm.ops.description import Description

# Each checks sizes, repacks constants, and gives the result of a call of the kernel.
BINDERS: Mapping[registry.Op, Callable[[Binding], Value]] = {
    registry.MATMUL: matmul.bind,
    registry.GROUPED_MATMUL: grouped_matmul.bind,
    **dict.fromkeys(registry.CACHED, cached.bind),
    registry.ATTENTION: layers.bind_attention,
    registry.CONVOLUTION: layers.bind_convolution,
    registry.QUANTISED_CONVOLUTION: layers.bind_quantised_convolution,
    registry.MAX_POOLING: layers.bind_convolution,
    registry.BATCHED_MATMUL: layers.bind_batched_matmul,
    registry.NORMALISATION: norms.bind,
}
# For the ops that have TOSA: the operands in a kernel's shapes, with their sizes checked.
_CHECKS: Mapping[registry.Op, Callable[[Binding], Mapping[Any, Value]]] = {
    registry.MATMUL: matmul.checked,
    registry.GROUPED_MATMUL: grouped_matmul.checked,
}


def bind_kernels(program: Program, options: Options) -> None:
    choice_for = functools.cache(lambda name, description: _choice(name, description, options))
    functions: dict[registry.Op, dict[object, mlir.Operation]] = defaultdict(dict)
    found = [(each, function_of(each), each.name) for each in _uses(program)]
    totals, uses = Counter(use[1:] for use in found), Counter[tuple[str, str]]()
    by_block: dict[mlir.Block, dict[Any, Any]] = defaultdict(dict)  # no other block can use what a branch has built
    for operation, entry, name in found:
        op, number = dialect.op_of(operation), uses[entry, name]
        description, given = dialect.description_of(operation), dialect.arguments_of(operation)
        built = by_block[operation.block]
        site = Site(operation, entry_points.expected_rows(program, entry), number + 1 == totals[entry, name], built)
        how = choice_for(name, description), functions[op], site
        with before(operation):
            binding = Binding(program, options, description, given, origin(operation), *how)
            if name == dialect.TO_TOSA:
                replace(operation, _tosa_arguments(op, binding))
            else:
                replace(operation, [_as_type(BINDERS[op](binding), operation.result.type)])
        uses[entry, name] += 1
    for operation in program.operations(dialect.FROM_TOSA):
        with before(operation):
            result = boundary.leave(operands(operation)[0], dialect.dtype_left(operation))
            replace(operation, [_as_type(result, operation.result.type)])
    erase_unused_functions(program)
    erase_dead(program)


def record_kernels(program: Program, options: Options) -> None:
    """A row for each op that has kernels, which a compiled folder keeps for `inspect`."""
    summary = functools.cache(lambda name, each: each.summary() | _choice(name, each, options).summary())
    program.calls = [
        {
            "op": dialect.op_of(each).name,
            **({"function": function_of(each)} if len(program.functions) > 1 else {}),
            "layer": origin(each).layer,
            **summary(each.name, dialect.description_of(each)),
        }
        for each in _uses(program)
    ]


def _uses(program: Program) -> list[mlir.Operation]:
    return program.operations(*registry.BY_IR_NAME, dialect.TO_TOSA)


def _choice(name: str, description: Description, options: Options) -> Choice:
    return as_written(description) if name == dialect.TO_TOSA else choose(description, options)


def _tosa_arguments(op: registry.Op, binding: Binding) -> list[Value]:
    tosa, wanted = KERNELS[op].tosa, [result.type for result in results(binding.site.operation)]
    if (
        tosa is None
        or tosa.fault(binding.description)
        or wanted != [*tosa.parameters(binding.description, False).values()]
    ):
        fault = f"the results of {dialect.TO_TOSA} do not follow from its description; undo the edit of either"
        raise InputError(str(Diagnostic(binding.where, fault)))
    return tosa.enter(binding.description, _CHECKS[op](binding))


def _as_type(result: Value, type: mlir.Type) -> Value:
    torch_type = TorchTensor.of(type)
    shape = Type.of(type).shape if torch_type is None else torch_type.shape
    assert shape is not None
    return from_builtin(tensors.cast(result, tensor(shape, result.type.element)), type)
