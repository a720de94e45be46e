"""Loops that a condition ends, in the one form that IREE's compiler does not crash on.

Its analysis of memory takes the n-th operand of an `scf.while` to be the n-th result. torch-mlir puts the condition
before the operands, and MLIR drops each result that is unused or unchanged.
"""

from __future__ import annotations

from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace, results
from scaledmm.ir.torch_ops import LOOP, is_while_loop
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import I1
from scaledmm.ir.values import Value, create, emit


def align_loops(program: Program) -> None:
    for loop in filter(is_while_loop, program.operations(LOOP)):
        if all(map(TorchTensor.of, loop.results.types)):
            with before(loop):
                replace(loop, list(map(from_builtin, _as_scf(loop), loop.results.types)))
    for loop in program.operations("scf.while"):
        last = control.terminator(loop.regions[1].blocks[0])
        with before(last):
            for index, value in enumerate(operands(last)):
                last.operands[index] = _hidden(value).raw
        with mlir.InsertionPoint.after(loop), loop.location:
            for value in results(loop):
                _hidden(value)


def _as_scf(loop: mlir.Operation) -> list[Value]:
    """It carries its condition last."""
    trips, *first = operands(loop)

    def carried(condition: Value, *values: Value) -> list[Value]:
        return [*map(to_builtin, values), emit("torch_c.to_i1", [condition], I1)]

    def step(*values: Value) -> list[Value]:
        given = [trips, *map(from_builtin, values[:-1], loop.results.types)]
        return carried(*control.move_here(loop.regions[0].blocks[0], given))

    given = carried(*first)
    types = [value.type for value in given]
    made = create("scf.while", given, types, regions=2)
    control.fill_region(made.regions[0], types, lambda *values: [values[-1], *values], "scf.condition")
    control.fill_region(made.regions[1], types, step, "scf.yield")
    return results(made)[:-1]


def _hidden(value: Value) -> Value:
    if not value.type.container:
        return value
    return tensors.known_as(emit("util.optimization_barrier", [value], value.type), tensors.sizes(value))
