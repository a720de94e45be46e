"""The matmuls alone, a function for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from scaledmm.core.options import Options
from scaledmm.errors import InputError
from scaledmm.exporter import notes
from scaledmm.ir import control, dialect, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, origin
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, attribute
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.tosa import interface
from scaledmm.ops import registry
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, recipe_name

Product = Matmul | GroupedMatmul


def extract_matmuls(program: Program, options: Options) -> None:
    """Leaves only the TOSA functions. Several get a `@main` that calls each, so that the module can be compiled."""
    module, functions, lines = mlir.Module.create(), list[mlir.Operation](), []
    for index, (matmul, layers) in enumerate(_layers_by_matmul(program).items()):
        tosa = KERNELS[registry.of_description(matmul)].tosa
        assert tosa is not None
        with mlir.InsertionPoint(program.module.body):
            functions.append(_published(tosa.function(matmul, options.uses_matmul_t), f"matmul_{index}", layers[0]))
        module.body.append(functions[-1])
        lines += _notes(f"matmul_{index}", matmul, tosa.parameters(matmul, options.uses_matmul_t), layers)
    if len(functions) > 1:
        with mlir.InsertionPoint(module.body):
            module.body.append(_main(functions))
        lines.append("@main calls each function in turn. It takes all their arguments, and returns all their results.")
    program.module, program.weights = module, {}
    notes.attach(program, lines)


def _layers_by_matmul(program: Program) -> dict[Product, list[str]]:
    """A dynamic K has no function, and is represented by that of one piece."""
    found: dict[Product, list[str]] = {}
    for operation in program.operations(dialect.TO_TOSA, dialect.MATMUL, registry.GROUPED_MATMUL.ir_name):
        matmul, layer = dialect.description_of(operation), origin(operation).layer
        if not matmul.is_empty:
            layer = layer if matmul.piece == matmul else f"each piece of K in {layer or 'a call'}"
            found.setdefault(matmul.piece.meaning, []).append(layer)
    if not found:
        raise InputError("the program has no scaled matmul to write, other than empty ones")
    return found


def _published(function: mlir.Operation, symbol: str, layer: str) -> mlir.Operation:
    function.attributes["sym_name"] = attribute(symbol)
    for name in "sym_visibility", tosa_checksums.CHECKSUM:
        del function.attributes[name]
    for operation in (each.operation for each in function.regions[0].blocks[0].operations):
        if tosa_checksums.CHECKSUM in operation.attributes:
            tosa_checksums.name_layer(operation, layer)
    return function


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
        f"  argument {i}, {type}: {notes.note_on(matmul, role, type)}"
        for i, (role, type) in enumerate(parameters.items())
    ]
    if interface.expressible(plain).result != plain.result:
        lines.append(f"  The result is float32; the caller rounds it to {plain.result}, which TOSA lacks.")
    return lines
