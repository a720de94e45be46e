"""Each function as one graph with no calls, which is what TOSA's serialiser takes."""

from __future__ import annotations

import dataclasses

from scaledmm.importer.tosa.inlining import inline
from scaledmm.ir import control, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, origin, replace, results
from scaledmm.ir.values import Value, emit
from scaledmm.lowering.tosa_calls import erase_unused_functions


def inline_tosa_calls(program: Program) -> None:
    functions = {control.symbol_of(function): function for function in tosa_checksums.sealed_functions(program)}
    for call in program.operations("func.call"):
        if (function := functions.get(call.attributes["callee"].value)) is not None:
            _inline(function, call)
    erase_unused_functions(program)


def _inline(function: mlir.Operation, call: mlir.Operation) -> None:
    """Each mark is made again, to name the call's layer, and since two arguments may now be one value."""
    block, (copies, returned) = function.regions[0].blocks[0], inline(function, operands(call), call)
    values = dict(zip(block.arguments, operands(call), strict=True))
    for original, copy in zip((each.operation for each in block.operations), copies, strict=False):
        values |= zip(original.results, results(copy), strict=True)
        copy.location = call.location
        if tosa_checksums.CHECKSUM in copy.attributes and (mark := tosa_checksums.read_checksummed(original)):
            given = {role: values[value.raw] for role, value in mark.arguments.items()}
            renewed = dataclasses.replace(mark, arguments=given, layer=origin(call).layer)
            tosa_checksums.add_checksum(Value(copy.result), renewed)
    replace(call, returned)


def separate_results(program: Program) -> None:
    """Serialised TOSA gives a tensor one name, so no result may be an input or another result as well."""
    for operation in program.operations("func.return", "tosa.yield"):
        given = operands(operation)
        for index, value in enumerate(given):
            if isinstance(value.raw, mlir.BlockArgument) or value.raw in [other.raw for other in given[:index]]:
                with before(operation):
                    operation.operands[index] = emit("tosa.identity", [value], value.type).raw
