"""The whole program as one function of TOSA, which is what TOSA's serialiser and reference model take."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from scaledmm.errors import Diagnostic, Origin
from scaledmm.exporter import bridge, constants, sources, torch_conversion
from scaledmm.exporter.functions import Product, checksummed_body, note_on, parameters_of
from scaledmm.exporter.notes import CHANGED
from scaledmm.exporter.validation import refusal
from scaledmm.importer.dialect.entry_point import name_entry_point
from scaledmm.ir import control, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, is_used, operands, origin, replace
from scaledmm.ir.types import I32, Type, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.portable.matmul import interface
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.ops.registry import GROUPED_MATMUL

OPS = (dialect.MATMUL, GROUPED_MATMUL.ir_name)
_PLACE = "scaledmm.place"  # of a matmul, while the ops around it are converted; it takes the computed arguments
_CHECKS = ("cf.assert", "torch.runtime.assert", "torch.aten._assert_scalar", "torch.bind_symbolic_shape")


@dataclass(frozen=True)
class _Call:
    matmul: Product
    arguments: dict[Any, tuple[sources.Source, Type]]


@dataclass
class _Made:
    """The constants and the changed inputs so far."""

    block: mlir.Block
    values: dict[object, Value] = field(default_factory=dict)
    changed: list[tuple[tuple[int, ...], Value, str]] = field(default_factory=list)


def convert(program: Program, successor: bool) -> tuple[Program, list[str]]:
    """The module, and the notes on its inputs."""
    name_entry_point(program)
    if "main" not in program.definitions():
        raise refusal(Diagnostic(Origin(), "the module has several functions, and no @main"))
    if all(operation.name.startswith(("tosa.", "func.", "builtin.module")) for operation in program.operations()):
        return program, ["The source was TOSA already."]
    calls = _set_matmuls_aside(program, successor)
    _isolate_weights(program)
    torch_conversion.convert(program)
    made = _Made(program.definitions()["main"].regions[0].blocks[0])
    originals = [Value(argument) for argument in made.block.arguments]
    for operation in program.operations(_PLACE, dialect.WEIGHT):
        with before(operation):
            if operation.name == _PLACE:
                value = _matmul(operation, calls[operation.attributes["index"].value], made, successor)
            else:
                weight = program.weights[operation.attributes["name"].value]
                value = constants.const(weight.load(), Type.of(operation.result.type))
            replace(operation, [value])
    tosa.erase_dead(program)
    _separate_results(program)
    return program, _order_inputs(program, originals, made)


def _set_matmuls_aside(program: Program, successor: bool) -> list[_Call]:
    calls, faults = [], []
    operations, main = program.operations(*OPS), program.definitions()["main"]
    for operation in operations:
        try:
            calls.append(_read(program, operation, main, successor))
        except sources.Inexpressible as reason:
            faults.append(Diagnostic(origin(operation), str(reason)))
    for operation in program.operations(dialect.STATE_STORE):
        faults.append(Diagnostic(origin(operation), f"the program changes its buffer {operation.attributes['name']}"))
    faults += program.refusals
    if faults:
        raise refusal(*faults)
    for index, (operation, call) in enumerate(zip(operations, calls, strict=True)):
        given = dialect.arguments_of(operation)
        with before(operation):
            computed = [
                given[role] for role, (source, _) in call.arguments.items() if isinstance(source, sources.Computed)
            ]
            builtin = [bridge.to_tosa(value, operation) for value in computed]
            place = emit(_PLACE, builtin, bridge.builtin_type(operation.result, operation), index=index)
            bridge.replace_by_tosa(operation, place)
    for check in program.operations(*_CHECKS):
        check.erase()
    erase_dead(program)
    return calls


def _read(program: Program, operation: mlir.Operation, main: mlir.Operation, successor: bool) -> _Call:
    whole = dialect.description_of(operation)
    matmul = _plain(whole)
    inner = interface.expressible(matmul)
    if operation.parent != main:
        raise sources.Inexpressible("this call is not directly in @main")
    if whole.piece != whole:
        raise sources.Inexpressible("only a run tells how much of K this call sums, which TOSA cannot say")
    if isinstance(whole, GroupedMatmul) and (whole.cut == "none" or matmul.m is None):
        raise sources.Inexpressible("this grouped call is a batch, or has a dynamic number of rows")
    if whole.is_empty:
        raise sources.Inexpressible("this call is empty, and TOSA has no empty tensors")
    if inner.result != matmul.result:
        raise sources.Inexpressible(f"this call gives {matmul.result}, which TOSA lacks")
    parameters = parameters_of(whole, successor).items()
    return _Call(whole, {role: (sources.find(program, operation, role, type), type) for role, type in parameters})


def _plain(matmul: Product) -> Matmul:
    return matmul.matmul if isinstance(matmul, GroupedMatmul) else matmul


def _isolate_weights(program: Program) -> None:
    """Gives the weights builtin types, so that the conversion lets them be, and never has to print them."""
    for operation in program.operations(dialect.WEIGHT):
        with before(operation):
            weight = dialect.weight(
                operation.attributes["name"].value, bridge.builtin_type(operation.result, operation)
            )
            bridge.replace_by_tosa(operation, weight)


def _matmul(place: mlir.Operation, call: _Call, made: _Made, successor: bool) -> Value:
    computed = iter(operands(place))
    given: dict[Any, Value] = {}
    for role, (source, type) in call.arguments.items():
        if isinstance(source, sources.Computed):
            given[role] = _shaped(_gathered(next(computed), source), _plain(call.matmul), role, type, given)
            continue
        key = source.key if isinstance(source, sources.Constant) else source
        if key not in made.values and isinstance(source, sources.Constant):
            made.values[key] = constants.const(source.codes, type, source.scales)
        elif key not in made.values and isinstance(source, sources.Input):
            made.values[key] = Value(made.block.add_argument(type.build(), place.location))
            made.changed.append((source.indices, made.values[key], note_on(call.matmul, role, type)))
        given[role] = made.values[key]
    result = checksummed_body(call.matmul, given, successor, origin(place).layer)
    return tosa.reshape(result, [tosa.size(result, 1), tosa.size(result, 2)])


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


def _separate_results(program: Program) -> None:
    """Serialised TOSA gives a tensor one name, so no result may be an input or another result as well."""
    for operation in program.operations("func.return"):
        given = operands(operation)
        for index, value in enumerate(given):
            if isinstance(value.raw, mlir.BlockArgument) or value.raw in [other.raw for other in given[:index]]:
                with before(operation):
                    operation.operands[index] = emit("tosa.identity", [value], value.type).raw


def _order_inputs(program: Program, originals: list[Value], made: _Made) -> list[str]:
    """Puts each changed input in the place of its original, which goes unless something else still reads it."""
    names = [spec.name for spec in program.functions["main"].signature.inputs] if program.functions else []
    names = names or [f"input_{index}" for index in range(len(originals))]
    replaced = {index for indices, _, _ in made.changed for index in indices}
    inputs = []
    for index, original in enumerate(originals):
        if index not in replaced or is_used(original.raw):
            inputs.append((original, f"{names[index]}, unchanged"))
        for indices, value, note in made.changed:
            if indices[0] == index:
                inputs.append((value, f"{' and '.join(names[i] for i in indices)}, {CHANGED}: {note}"))
    count = len(made.block.arguments)
    notes = [f"Argument {index}, {value.type}, is {note}." for index, (value, note) in enumerate(inputs)]
    for value, _ in inputs:
        value.raw.replace_all_uses_with(made.block.add_argument(value.raw.type, value.raw.location))
    for _ in range(count):
        made.block.erase_argument(0)
    control.set_types(program.definitions()["main"], inputs=made.block.arguments.types)
    return notes
