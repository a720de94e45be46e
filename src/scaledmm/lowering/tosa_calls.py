"""Into the stage `tosa`, where a matmul is a call of its TOSA function, and out of it again."""

from __future__ import annotations

import functools
from collections.abc import Callable

from scaledmm.core.options import Options
from scaledmm.ir import control, dialect, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, producer, replace, results
from scaledmm.ir.values import create, emit
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.tosa.functions import is_function_of
from scaledmm.ops.description import Description


def call_tosa_functions(program: Program, options: Options) -> None:
    """An op that TOSA cannot say stays as it is."""
    erase_dead(program)
    functions: dict[Description, mlir.Operation] = {}
    for operation in dialect.described_operations(program):
        op, description = dialect.op_of(operation), dialect.description_of(operation)
        if (tosa := KERNELS[op].tosa) is None or tosa.fault(description):
            continue
        with before(operation):
            if description not in functions:
                functions[description] = tosa.function(description, options.uses_matmul_t)
            given, types = list(dialect.arguments_of(operation).values()), control.type_of(functions[description])
            entered = create(dialect.TO_TOSA, given, types.inputs, op=op.name, **dialect.tag(description))
            result = control.call(functions[description], results(entered))
            replace(operation, [emit(dialect.FROM_TOSA, result, operation.result.type, dtype=description.result.name)])


def release_tosa_calls(program: Program) -> None:
    """A call that still means its description becomes the described op again, which any kernel may compute.

    One that was edited, in its function or around it, stays a call.
    """
    tosa_checksums.disown_edited_functions(program)
    functions = program.definitions()
    means = functools.cache(lambda callee, description: is_function_of(functions[callee], description))
    for left in program.operations(dialect.FROM_TOSA):
        if found := _unedited(left, means):
            call, entered = found
            with before(entered):
                described = dialect.described(
                    dialect.description_of(entered), dialect.arguments_of(entered), left.result.type
                )
            replace(left, [described])
            call.erase()
            entered.erase()


def _unedited(
    left: mlir.Operation, means: Callable[[str, Description], bool]
) -> tuple[mlir.Operation, mlir.Operation] | None:
    """The call before `left`, and the op that makes its arguments, if nothing else comes between or reads them."""
    call = producer(operands(left)[0], "func.call")
    entered = producer(operands(call)[0], dialect.TO_TOSA) if call is not None and len(call.operands) else None
    if call is None or entered is None or list(call.operands) != list(entered.results):
        return None
    if any(len(list(value.uses)) != 1 for value in (*entered.results, *call.results)):
        return None
    description = dialect.description_of(entered)
    is_same = means(call.attributes["callee"].value, description) and dialect.dtype_left(left) == description.result
    return (call, entered) if is_same else None


def erase_unused_functions(program: Program) -> None:
    """The TOSA functions whose calls were all replaced."""
    called = {call.attributes["callee"].value for call in program.operations("func.call")}
    for function in tosa_checksums.sealed_functions(program):
        if control.symbol_of(function) not in called:
            function.erase()
