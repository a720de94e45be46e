"""The matmuls alone, a function for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from scaledmm.exporter import grouped, matmuls
from scaledmm.exporter.notes import argument_note
from scaledmm.ir import control, dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.portable.matmul import interface
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, recipe_name

_Product = TypeVar("_Product", Matmul, GroupedMatmul)
Product = Matmul | GroupedMatmul


def without_constants(matmul: _Product) -> _Product:
    if isinstance(matmul, GroupedMatmul):
        return replace(matmul, matmul=without_constants(matmul.matmul))
    return matmuls.without_constants(matmul)


def parameters_of(matmul: Product, successor: bool) -> Mapping[Any, Type]:
    if isinstance(matmul, GroupedMatmul):
        return grouped.parameters(matmul, successor)
    return matmuls.parameters(matmul, successor)


def note_on(matmul: Product, key: Any, type: Type) -> str:
    return grouped.note(matmul, key, type) if isinstance(matmul, GroupedMatmul) else argument_note(matmul, key, type)


def checksummed_body(matmul: Product, given: Mapping[Any, Value], successor: bool, layer: str) -> Value:
    if isinstance(matmul, GroupedMatmul):
        return grouped.build(matmul, given, lambda own: checksummed_body(matmul.matmul, own, successor, layer))
    return matmuls.checksummed_body(matmul, given, successor, layer)


def of_matmuls(layers: Mapping[Product, Sequence[str]], successor: bool) -> tuple[Program, list[str]]:
    """The module, and its notes. Several functions get a `@main` that calls each, so that it can be compiled."""
    program, notes, functions = Program(mlir.Module.create()), [], []
    with mlir.InsertionPoint(program.module.body):
        for index, (matmul, names) in enumerate(layers.items()):
            parameters = parameters_of(matmul, successor)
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
    symbol: str, matmul: Product, parameters: Mapping[Any, Type], successor: bool, layer: str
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


def _notes(symbol: str, matmul: Product, parameters: Mapping[Any, Type], layers: Sequence[str]) -> list[str]:
    named = ", ".join(dict.fromkeys(filter(None, layers)))
    if isinstance(matmul, GroupedMatmul):
        plain, kind = matmul.matmul, f" in {matmul.groups} groups" + ", with A and B swapped" * (matmul.cut == "N")
    else:
        plain, kind = matmul, ""
    lines = [f"@{symbol}: {recipe_name(plain)}{kind}" + (named and f", for {named}")]
    lines += [
        f"  argument {i}, {type}: {note_on(matmul, role, type)}" for i, (role, type) in enumerate(parameters.items())
    ]
    if interface.expressible(plain).result != plain.result:
        lines.append(f"  The result is float32; the caller rounds it to {plain.result}, which TOSA lacks.")
    return lines
