"""Removes the boundaries of the TOSA functions. Each argument becomes a constant, an input of `@main`, or TOSA."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from scaledmm.core.signature import MAIN
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic, Origin
from scaledmm.exporter import bridge, constants, notes, sources
from scaledmm.exporter.torch_conversion import is_tosa
from scaledmm.exporter.validation import refusal
from scaledmm.formats import dtypes
from scaledmm.ir import control, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_used, operands, origin, replace, results
from scaledmm.ir.types import I32, Type, tensor
from scaledmm.ir.values import Value, attribute, emit
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.tosa import interface
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role

_CHANGED = "scaledmm.changed"  # of `@main`: for each input that was added, those that it is made from, and how

_Sources = dict[Any, tuple[sources.Source, Type]]


def resolve_boundaries(program: Program) -> None:
    if MAIN not in program.definitions():
        raise refusal(Diagnostic(Origin(), "the module has several functions, and no @main"))
    if is_tosa(program):
        return
    main, made, changed = program.definitions()[MAIN], dict[object, Value](), list[object]()
    block = main.regions[0].blocks[0]
    for operation, found in _sources_of_all(program, main):
        matmul, stored, given = dialect.description_of(operation), dialect.arguments_of(operation), dict[Any, Value]()
        with before(operation):
            for role, (source, type) in found.items():
                if isinstance(source, sources.Computed):
                    value = _gathered(bridge.to_tosa(stored[role], operation), source)
                    given[role] = _shaped(value, _plain(matmul), role, type, given)
                    continue
                key = source.key if isinstance(source, sources.Constant) else source
                if key not in made and isinstance(source, sources.Constant):
                    scales = {} if source.scales is None else {"scales": _stored(program, source.scales)}
                    made[key] = emit(dialect.WEIGHT, [], type, name=_stored(program, source.codes), **scales)
                elif key not in made and isinstance(source, sources.Input):
                    made[key] = Value(block.add_argument(type.build(), operation.location))
                    changed.append({"inputs": source.indices, "note": notes.note_on(matmul, role, type)})
                given[role] = made[key]
        replace(operation, list(given.values()))
    for operation in program.operations(dialect.FROM_TOSA):
        (result,) = operands(operation)
        with before(operation):
            bridge.replace_by_tosa(operation, tosa.reshape(result, [tosa.size(result, 1), tosa.size(result, 2)]))
    main.attributes[_CHANGED] = attribute(changed)
    control.set_types(main, inputs=block.arguments.types)


def _sources_of_all(program: Program, main: mlir.Operation) -> list[tuple[mlir.Operation, _Sources]]:
    """For each `to_tosa`. Refuses all that TOSA cannot say at once."""
    found, faults = [], []
    for operation in program.operations(dialect.TO_TOSA, *(op.ir_name for op in KERNELS)):
        try:
            found.append((operation, _sources(program, operation, main)))
        except sources.Inexpressible as reason:
            faults.append(Diagnostic(origin(operation), str(reason)))
    for operation in program.operations(dialect.STATE_STORE):
        faults.append(Diagnostic(origin(operation), f"the program changes its buffer {operation.attributes['name']}"))
    if faults := faults + program.refusals:
        raise refusal(*faults)
    return found


def _sources(program: Program, operation: mlir.Operation, main: mlir.Operation) -> _Sources:
    whole, meaning = dialect.description_of(operation), KERNELS[dialect.op_of(operation)].tosa
    if operation.parent != main:
        raise sources.Inexpressible("this call is not directly in @main")
    if meaning is None or operation.name != dialect.TO_TOSA:
        raise sources.Inexpressible((meaning and meaning.fault(whole)) or f"{operation.name} has no TOSA function")
    if isinstance(whole, GroupedMatmul) and (whole.cut == "none" or whole.matmul.m is None):
        raise sources.Inexpressible("this grouped call is a batch, or has a dynamic number of rows")
    if interface.expressible(_plain(whole)).result != whole.result:
        raise sources.Inexpressible(f"this call gives {whole.result}, which TOSA lacks")
    types = [result.type for result in results(operation)]
    roles = meaning.parameters(whole, any(map(tosa.block_element, types)))
    pairs = zip(roles, types, strict=True)
    return {role: (sources.find(program, operation, role, type), type) for role, type in pairs}


def _plain(matmul: Matmul | GroupedMatmul) -> Matmul:
    return matmul.matmul if isinstance(matmul, GroupedMatmul) else matmul


def _stored(program: Program, array: Array) -> str:
    """The name of a new weight of these bytes."""
    name = f"tosa/{len(program.weights)}"
    program.weights[name] = Weight(dtypes.U8, (array.nbytes,), lambda: array.reshape(-1).view(np.uint8))
    return name


def _gathered(value: Value, source: sources.Computed) -> Value:
    if source.offsets is None:
        return value
    count = source.offsets.size
    flat = tosa.reshape(value, [1, math.prod(size or 0 for size in value.type.shape), 1])
    indices = constants.const(source.offsets, tensor((1, count), I32))
    return emit("tosa.gather", [flat, indices], tensor((1, count, 1), value.type.element))


def _shaped(value: Value, matmul: Matmul, role: Role | str, type: Type, given: dict[Role, Value]) -> Value:
    """Reshapes and pads a computed argument to `type`."""
    if not isinstance(role, Role):
        return tosa.reshape(value, [size or 0 for size in type.shape])
    if role in (Role.A, Role.B):
        sizes = [1, type.shape[1] or tosa.size(value, 0), matmul.k]
    else:
        rows = tosa.size(given[Role.A if role.of_a else Role.B], 1)
        sizes = [rows if size is None else size for size in type.shape]
        if scale := {Role.A_SCALE: matmul.a.scale, Role.B_SCALE: matmul.b.scale}.get(role):
            sizes[2] = scale.grid(1, matmul.k)[1]
    return tosa.pad_last_axis(tosa.reshape(value, sizes), type.shape[2] or 0)


def order_inputs(program: Program) -> None:
    """Puts each changed input in the place of its original, which goes unless something else still reads it."""
    main = program.definitions()[MAIN]
    if _CHANGED not in main.attributes:
        notes.attach(program, ["The source was TOSA already."])
        return
    block = main.regions[0].blocks[0]
    changed = [([index.value for index in each["inputs"]], each["note"].value) for each in main.attributes[_CHANGED]]
    del main.attributes[_CHANGED]
    arguments = [Value(argument) for argument in block.arguments]
    originals, added = arguments[: len(arguments) - len(changed)], arguments[len(arguments) - len(changed) :]
    names = [spec.name for spec in program.functions[MAIN].signature.inputs] if program.functions else []
    names = names or [f"input_{index}" for index in range(len(originals))]
    replaced = {index for indices, _ in changed for index in indices}
    inputs = []
    for index, original in enumerate(originals):
        if index not in replaced or is_used(original.raw):
            inputs.append((original, f"{names[index]}, unchanged"))
        for (indices, note), value in zip(changed, added, strict=True):
            if indices[0] == index:
                inputs.append((value, f"{' and '.join(names[i] for i in indices)}, {notes.CHANGED}: {note}"))
    notes.attach(program, [f"Argument {i}, {value.type}, is {note}." for i, (value, note) in enumerate(inputs)])
    for value, _ in inputs:
        value.raw.replace_all_uses_with(block.add_argument(value.raw.type, value.raw.location))
    for _ in arguments:
        block.erase_argument(0)
    control.set_types(main, inputs=block.arguments.types)
