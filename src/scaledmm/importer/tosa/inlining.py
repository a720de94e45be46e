"""Inlines TOSA functions, so that a constant that is passed to one is still seen as a constant.

The upstream inliner would verify the module, fold operations, and bury each operation's line in a call site.
"""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.core.signature import MAIN
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, function_of, operands, origin, replace
from scaledmm.ir.values import Value


def inline_tosa_functions(program: Program) -> None:
    functions = program.definitions()
    if any(operation.name.startswith("torch.") for operation in program.operations()):
        functions = {name: functions[name] for name in {function_of(op) for op in tosa.operations(program)} if name}
    straight = {name: function for name, function in functions.items() if len(function.regions[0].blocks) == 1}
    inlined = set()
    for _ in range(len(straight) + 1):  # no chain of calls is longer, unless it is a cycle
        calls = [call for call in program.operations("func.call") if _callee(call) in straight]
        for call in calls:
            if _callee(call) == function_of(call):
                reason = f"@{_callee(call)} calls itself, which a TOSA graph cannot do"
                raise UnsupportedProgramError(Diagnostic(origin(call), reason))
            inlined.add(_callee(call))
            replace(call, inline(straight[_callee(call)], operands(call), call)[1])
        if not calls:
            break
    for name in inlined - {MAIN}:
        functions[name].erase()


def _callee(call: mlir.Operation) -> str:
    return str(call.attributes["callee"].value)


def inline(
    function: mlir.Operation, arguments: Sequence[Value], place: mlir.Operation
) -> tuple[list[mlir.Operation], list[Value]]:
    """Copies a function's one block to just before `place`. Returns the copies, and the values that it returns."""
    copy = function.clone(ip=mlir.InsertionPoint(place)).operation
    block = copy.regions[0].blocks[0]
    for argument, value in zip(block.arguments, arguments, strict=True):
        argument.replace_all_uses_with(value.raw)
    *body, terminator = [operation.operation for operation in block.operations]
    for operation in body:
        operation.move_before(place)
    returned = operands(terminator)
    copy.erase()
    return body, returned
