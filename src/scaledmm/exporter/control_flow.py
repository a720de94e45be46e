"""Branches and loops as `tosa.cond_if` and `tosa.while_loop`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from scaledmm.errors import Diagnostic
from scaledmm.exporter import bridge
from scaledmm.exporter.validation import refusal
from scaledmm.formats.dtypes import BOOL
from scaledmm.ir import control, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, producer, replace, results
from scaledmm.ir.torch_ops import IF, LOOP, TRUTH, dtype_of, is_while_loop
from scaledmm.ir.values import Value, create, emit

_COND_IF, _WHILE_LOOP, _YIELD = "tosa.cond_if", "tosa.while_loop", "tosa.yield"


def convert_control_flow(program: Program) -> None:
    """The bodies keep their Torch ops, and still use values from outside."""
    for operation in program.operations(IF, LOOP):
        with before(operation):
            made = _if(operation) if operation.name == IF else _loop(operation)
            replace(operation, list(map(_to_torch, made, operation.results.types)))


def _if(operation: mlir.Operation) -> list[Value]:
    def branch(block: mlir.Block) -> list[Value]:
        return [bridge.to_tosa(value, operation) for value in control.move_here(block, [])]

    types = [bridge.builtin_type(result, operation) for result in operation.results]
    made = create(_COND_IF, [_condition(operands(operation)[0], operation)], types, regions=2)
    for old, new in zip(operation.regions, made.regions, strict=True):
        control.fill_region(new, [], functools.partial(branch, old.blocks[0]), _YIELD)
    return results(made)


def _loop(operation: mlir.Operation) -> list[Value]:
    """It carries its condition, which the body computes."""
    if not is_while_loop(operation):
        raise refusal(Diagnostic(origin(operation), "this loop counts with a Python number; use torch.while_loop"))
    trips, *first = operands(operation)

    def carried(condition: Value, *tensors: Value) -> list[Value]:
        return [_condition(condition, operation), *(bridge.to_tosa(value, operation) for value in tensors)]

    def step(_: Value, *values: Value) -> list[Value]:
        given = [trips, *map(_to_torch, values, operation.results.types)]
        return carried(*control.move_here(operation.regions[0].blocks[0], given))

    given = carried(*first)
    types = [value.type for value in given]
    made = create(_WHILE_LOOP, given, types, regions=2)
    control.fill_region(made.regions[0], types, lambda goes_on, *_: [goes_on], _YIELD)
    control.fill_region(made.regions[1], types, step, _YIELD)
    return results(made)[1:]


def _condition(value: Value, operation: mlir.Operation) -> Value:
    truth = producer(value, TRUTH)
    if truth is None or dtype_of(operands(truth)[0]) != BOOL:
        raise refusal(Diagnostic(origin(operation), "this condition is a Python value; make it a tensor of bool"))
    return tosa.reshape(bridge.to_tosa(operands(truth)[0], operation), [])


def _to_torch(value: Value, type: mlir.Type) -> Value:
    return emit("torch_c.from_builtin_tensor", [value], type)


def isolate_regions(program: Program) -> None:
    """The specification lets a body use only its own arguments. Inner ones come first."""
    for operation in program.operations(_COND_IF, _WHILE_LOOP):
        blocks = [region.blocks[0] for region in operation.regions]
        outer = [_outer_uses(block) for block in blocks]
        passed = list(dict.fromkeys(value for uses in outer for value in uses))
        for block, uses in zip(blocks, outer, strict=True):
            arguments = [block.add_argument(value.type, operation.location) for value in passed]
            for value, argument in zip(passed, arguments, strict=True):
                for user, number in uses.get(value, ()):
                    user.operands[number] = argument
        if passed:
            _pass_on(operation, [Value(value) for value in passed])
    tosa.erase_dead(program)
    erase_dead(program)


def _outer_uses(block: mlir.Block) -> dict[mlir.Value, list[tuple[mlir.Operation, int]]]:
    """After the block has got its own copy of each constant, which so stays one, and of each shape."""
    found: dict[mlir.Value, list[tuple[mlir.Operation, int]]] = {}
    copies: dict[mlir.Value, mlir.Value] = {}

    def visit(user: mlir.Operation) -> None:
        for number, value in enumerate(user.operands):
            source = producer(Value(value))
            if (value.owner if source is None else source.block) == block:
                continue
            if source is None or not (source.name in ("tosa.const", dialect.WEIGHT) or _is_shape(value)):
                found.setdefault(value, []).append((user, number))
                continue
            if value not in copies:
                copy = source.clone(ip=mlir.InsertionPoint(user)).operation
                visit(copy)
                copies[value] = copy.result
            user.operands[number] = copies[value]

    for operation in [each.operation for each in block.operations]:
        visit(operation)
    return found


def _is_shape(value: mlir.Value) -> bool:
    return str(value.type).startswith("!tosa.shape")


def _pass_on(operation: mlir.Operation, passed: Sequence[Value]) -> None:
    """A loop carries them unchanged."""
    types = list(operation.results.types)
    if operation.name == _WHILE_LOOP:
        types += [value.raw.type for value in passed]
        with before(last := control.terminator(body := operation.regions[1].blocks[0])):
            create(_YIELD, [*operands(last), *map(Value, list(body.arguments)[-len(passed) :])])
        last.erase()
    with before(operation):
        made = create(operation.name, [*operands(operation), *passed], types, regions=2)
    for old, new in zip(operation.regions, made.regions, strict=True):
        old.blocks[0].append_to(new)
    replace(operation, results(made)[: len(operation.results)])
