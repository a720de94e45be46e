"""The matmuls alone, a function for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scaledmm.exporter.notes import argument_note
from scaledmm.ir import control, dialect, tosa, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.portable.matmul import body, interface
from scaledmm.ops.matmul import Matmul, Role, recipe_name


def without_constants(matmul: Matmul) -> Matmul:
    """Neither constness nor fast accumulation changes the TOSA."""
    return replace(matmul, a=replace(matmul.a, constant=False), b=replace(matmul.b, constant=False), fast_accum=False)


def checksummed_body(matmul: Matmul, given: Mapping[Role, Value], successor: bool, layer: str) -> Value:
    inner = without_constants(interface.expressible(matmul))
    result = body.build(inner, given, successor)
    # A description has no place for the extra scales that a block-scaled type forces on NVFP4.
    sides = (given[Role.A], inner.a), (given[Role.B], inner.b)
    if all(interface.is_mx(operand) or not tosa.block_element(value.type) for value, operand in sides):
        tosa_checksums.add_checksum(result, tosa_checksums.Checksummed(inner, dict(given), layer))
    return result


def of_matmuls(layers: Mapping[Matmul, Sequence[str]], successor: bool) -> tuple[Program, list[str]]:
    """The module, and its notes. Several functions get a `@main` that calls each, so that it can be compiled."""
    program, notes, functions = Program(mlir.Module.create()), [], []
    with mlir.InsertionPoint(program.module.body):
        for index, (matmul, names) in enumerate(layers.items()):
            parameters = interface.parameters(interface.expressible(matmul), successor)
            functions.append(_define(f"matmul_{index}", matmul, parameters, successor, names[0]))
            notes += _notes(f"matmul_{index}", matmul, parameters, names)
        if len(functions) > 1:
            functions.append(_main(functions))
            notes.append(
                "@main calls each function in turn. It takes all their arguments, and returns all their results."
            )
    for function in functions:
        program.module.body.append(function)
    return program, notes


def _define(
    symbol: str, matmul: Matmul, parameters: Mapping[Role, Type], successor: bool, layer: str
) -> mlir.Operation:
    def compute(*values: Value) -> list[Value]:
        return [checksummed_body(matmul, dict(zip(parameters, values, strict=True)), successor, layer)]

    return control.function(symbol, list(parameters.values()), compute, public=True, **dialect.tag(matmul))


def _main(functions: Sequence[mlir.Operation]) -> mlir.Operation:
    inputs = [control.type_of(function).inputs for function in functions]

    def call_each(*values: Value) -> list[Value]:
        given = iter(values)
        return [control.call(f, [next(given) for _ in types])[0] for f, types in zip(functions, inputs, strict=True)]

    return control.function("main", [type for types in inputs for type in types], call_each, public=True)


def _notes(symbol: str, matmul: Matmul, parameters: Mapping[Role, Type], layers: Sequence[str]) -> list[str]:
    named = ", ".join(dict.fromkeys(filter(None, layers)))
    lines = [f"@{symbol}: {recipe_name(matmul)}" + (named and f", for {named}")]
    lines += [
        f"  argument {i}, {type}: {argument_note(matmul, role, type)}"
        for i, (role, type) in enumerate(parameters.items())
    ]
    if interface.expressible(matmul).result != matmul.result:
        lines.append(f"  The result is float32; the caller rounds it to {matmul.result}, which TOSA lacks.")
    return lines
