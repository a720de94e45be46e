"""Removes the boundaries of the TOSA functions. Each argument becomes a constant, an input of the program, or TOSA."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from scaledmm.core.signature import MAIN, Function
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic
from scaledmm.exporter import bridge, constants, notes, sources, state
from scaledmm.exporter.torch_conversion import is_tosa
from scaledmm.exporter.validation import refusal
from scaledmm.formats import dtypes
from scaledmm.ir import control, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, function_of, is_used, operands, origin, replace, results
from scaledmm.ir.types import I32, Type, tensor
from scaledmm.ir.values import Value, attribute, emit
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.tosa import interface
from scaledmm.ops import registry
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role

_CHANGED = "scaledmm.changed"  # of a function: for each input that was added, those that it is made from, and how

_Sources = dict[Any, tuple[sources.Source, Type]]
_Calls = list[tuple[mlir.Operation, _Sources]]


def resolve_boundaries(program: Program) -> None:
    if is_tosa(program):
        return
    by_function, names = _sources_of_all(program), dict[object, dict[str, str]]()
    for symbol, function in program.definitions(public=True).items():
        _resolve(program, function, by_function[symbol], names)
    for operation in program.operations(dialect.FROM_TOSA):
        (result,) = operands(operation)
        with before(operation):
            bridge.replace_by_tosa(operation, tosa.reshape(result, [tosa.size(result, 1), tosa.size(result, 2)]))


def _resolve(program: Program, function: mlir.Operation, calls: _Calls, names: dict[object, dict[str, str]]) -> None:
    """`names` has the weights that stand for each constant so far, which all functions share."""
    block, made, changed = function.regions[0].blocks[0], dict[object, Value](), list[object]()
    for operation, found in calls:
        matmul, stored, given = dialect.description_of(operation), dialect.arguments_of(operation), dict[Any, Value]()
        with before(operation):
            for role, (source, type) in found.items():
                if isinstance(source, sources.Computed):
                    value = _gathered(bridge.to_tosa(stored[role], operation), source)
                    given[role] = _shaped(value, _plain(matmul), role, type, given)
                    continue
                key = (source.key, operation.parent == function) if isinstance(source, sources.Constant) else source
                if isinstance(source, sources.Constant):
                    names[source.key] = names.get(source.key) or _weights_of(program, source, type)
                    if key not in made or operation.parent != function:
                        made[key] = emit(dialect.WEIGHT, [], type, **names[source.key])
                elif key not in made:
                    made[key] = Value(block.add_argument(type.build(), operation.location))
                    changed.append({"inputs": source.indices, "note": notes.note_on(matmul, role, type)})
                given[role] = made[key]
        replace(operation, list(given.values()))
    function.attributes[_CHANGED] = attribute(changed)
    control.set_types(function, inputs=block.arguments.types)


def _sources_of_all(program: Program) -> dict[str, _Calls]:
    """For each `to_tosa`, by function. Refuses all that TOSA cannot say at once."""
    found: dict[str, _Calls] = defaultdict(list)
    faults, public = [], program.definitions(public=True)
    for operation in program.operations(dialect.TO_TOSA, *(op.ir_name for op in KERNELS if op not in registry.CACHED)):
        try:
            if function_of(operation) not in public:
                raise sources.Inexpressible("this call is in a private function")
            found[function_of(operation)].append((operation, _sources(program, operation)))
        except sources.Inexpressible as reason:
            faults.append(Diagnostic(origin(operation), str(reason)))
    if faults := faults + state.faults(program) + program.refusals:
        raise refusal(*faults)
    return found


def _sources(program: Program, operation: mlir.Operation) -> _Sources:
    whole, meaning = dialect.description_of(operation), KERNELS[dialect.op_of(operation)].tosa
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


def _weights_of(program: Program, source: sources.Constant, type: Type) -> dict[str, str]:
    """The attributes of its `scaledmm.weight`. A weight is converted only when it is written."""

    def stored(nbytes: int, load: Callable[[], Array]) -> str:
        name = f"{source.name}/tosa.{len(program.weights)}"
        program.weights[name] = Weight(dtypes.U8, (nbytes,), lambda: load().reshape(-1).view(np.uint8))
        return name

    dtype, scales = tosa.block_element(type) or tosa.dtype_of(type), source.scales
    assert dtype is not None
    nbytes = math.prod(size or 0 for size in type.shape) * np.dtype(dtype.numpy).itemsize
    names = {"name": source.name if source.codes is None else stored(nbytes, source.codes)}
    return names if scales is None else names | {"scales": stored(scales.nbytes, lambda: scales)}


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
    functions, lines = program.definitions(public=True), []
    for symbol, function in functions.items():
        if _CHANGED in function.attributes:
            lines += [f"@{symbol}:"] * (symbol != MAIN or len(functions) > 1)
            lines += _order(function, program.functions.get(symbol))
    notes.attach(program, lines or ["The source was TOSA already."])


def _order(function: mlir.Operation, record: Function | None) -> list[str]:
    """Returns a note on each argument."""
    block = function.regions[0].blocks[0]
    changed = [(each["inputs"], each["note"]) for each in dialect.plain(function.attributes[_CHANGED])]
    del function.attributes[_CHANGED]
    arguments = [Value(argument) for argument in block.arguments]
    originals, added = arguments[: len(arguments) - len(changed)], arguments[len(arguments) - len(changed) :]
    names = [spec.name for spec in record.signature.inputs] if record else []
    names = names or [f"input_{index}" for index in range(len(originals))]
    replaced = {index for indices, _ in changed for index in indices}
    inputs = []
    for index, original in enumerate(originals):
        if index not in replaced or is_used(original.raw):
            inputs.append((original, f"{names[index]}, unchanged"))
        for (indices, note), value in zip(changed, added, strict=True):
            if indices[0] == index:
                inputs.append((value, f"{' and '.join(names[i] for i in indices)}, {notes.CHANGED}: {note}"))
    lines = [f"Argument {i}, {value.type}, is {note}." for i, (value, note) in enumerate(inputs)]
    for value, _ in inputs:
        value.raw.replace_all_uses_with(block.add_argument(value.raw.type, value.raw.location))
    for _ in arguments:
        block.erase_argument(0)
    control.set_types(function, inputs=block.arguments.types)
    return lines
