"""TOSA's variables as declared state, and the marked TOSA around a cache as the op that it was written for."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scaledmm.core.weights import Array, Weight
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.ir import cache_checksums, dialect, tensors, tosa, variables
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LiteralReader
from scaledmm.ir.program import Program, before, location, operands, origin, producer, replace
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, create, emit
from scaledmm.ops.description import Description

_HELD = (dtypes.F32, dtypes.F16, dtypes.BF16, dtypes.I8, dtypes.I16, dtypes.I32, dtypes.I64)


@dataclass(frozen=True)
class _Use:
    """One marked op, with the read and the write of each of its caches."""

    root: mlir.Operation
    marked: cache_checksums.Marked
    accesses: dict[str, tuple[mlir.Operation, mlir.Operation]]  # by variable, in the order of the roles


def describe_cached_ops(program: Program) -> None:
    """A kernel lays out its cache in its own way, so it can have only the variables that nothing else touches."""
    declarations = {variables.name_of(each): each for each in program.at_top(variables.DECLARE)}
    accesses = defaultdict(list)
    for access in program.operations(variables.READ, variables.WRITE):
        accesses[variables.name_of(access)].append(access)
    by_caches: dict[tuple[Description, tuple[str, ...]], list[_Use]] = defaultdict(list)
    for use in _uses(program) if declarations else ():
        by_caches[use.marked.description, tuple(use.accesses)].append(use)
    for (_, names), uses in by_caches.items():
        are_alone = all(accesses[name] == [each for use in uses for each in use.accesses[name]] for name in names)
        if are_alone and all(_starts_empty(declarations[name]) for name in names):
            for use in uses:
                _describe(use)
            for name in names:
                _declare_state(declarations[name])


def _uses(program: Program) -> Iterator[_Use]:
    for root in tosa.operations(program):
        if cache_checksums.MARK in root.attributes and (marked := cache_checksums.read_mark(root)):
            inside = cache_checksums.inside(Value(root.result), marked)
            found = [_read_and_write(root, marked.arguments[role], new, inside) for role, new in marked.updated.items()]
            accesses = {variables.name_of(pair[0]): pair for pair in found if pair}
            if len(accesses) == len(marked.updated):
                yield _Use(root, marked, accesses)


def _read_and_write(
    root: mlir.Operation, old: Value, new: Value, inside: set[mlir.Value]
) -> tuple[mlir.Operation, mlir.Operation] | None:
    """None unless all that follows from the cache leaves the op only as its result, or by one write of `new`."""
    read, outside, pending = producer(old, variables.READ), [], [old.raw]
    for value in pending:
        for user in (use.owner.operation for use in value.uses):
            if len(user.results) != 1 or user.result not in inside:
                outside.append(user)
            elif user != root and user.result not in pending:
                pending.append(user.result)
    if read is None or [user.name for user in outside] != [variables.WRITE]:
        return None
    (write,) = outside
    is_same = variables.name_of(write) == variables.name_of(read) and write.operands[0] == new.raw
    return (read, write) if is_same and read.block == write.block == root.block else None


def _starts_empty(declaration: mlir.Operation) -> bool:
    return declaration.attributes.get("initial_value") == variables.zeros(variables.type_of(declaration))


def _describe(use: _Use) -> None:
    """The arguments are found again, since one may be the result of an op that has been replaced."""
    marked = cache_checksums.read_mark(use.root)
    assert marked is not None
    description, result = marked.description, use.root.result
    use.root.location = location(dataclasses.replace(origin(use.root), layer=marked.layer))
    with before(use.root):
        given = {role: tosa.stored(marked.arguments[role]) for role in description.arguments}
        made = dialect.described(description, given, tosa.stored_type(Type.of(result.type)), caches=list(use.accesses))
        replace(use.root, [tosa.retyped(made, Type.of(result.type))])
    for _, write in use.accesses.values():
        write.erase()


def _declare_state(declaration: mlir.Operation) -> None:
    with before(declaration):
        create(dialect.STATE, name=variables.name_of(declaration), type=variables.type_of(declaration))
    declaration.erase()


def declare_variables(program: Program) -> None:
    """One that has no first value starts as zeros."""
    reader, types = LiteralReader(program.module, program.weights), {}
    for declaration in program.at_top(variables.DECLARE):
        name, type = variables.name_of(declaration), variables.type_of(declaration)
        dtype, shape = tosa.dtype_of(type), tuple(size or 0 for size in type.shape)
        if dtype is None or dtype not in _HELD or None in type.shape:
            reason = f"the variable {name} is a {type}; give it static sizes, and a type such as f32, f16 or i8"
            raise UnsupportedProgramError(Diagnostic(origin(declaration), reason))
        literal = declaration.attributes.get("initial_value")
        first = np.zeros(shape, dtype.numpy) if literal is None else reader.read(literal, dtype)
        program.weights[name], types[name] = _weight(first, dtype), tensor(shape, dtype)
        _declare_state(declaration)
    for access in program.operations(variables.READ, variables.WRITE):
        name = variables.name_of(access)
        with before(access):
            if access.name == variables.READ:
                value = emit(dialect.STATE_LOAD, [], types[name], name=name)
                replace(access, [tosa.as_result(value, access.result)])
                continue
            value = operands(access)[0]
            for found, needed in zip(tensors.sizes(value), types[name].shape, strict=True):
                tosa.require_equal(found, needed or 0, access)
            create(dialect.STATE_STORE, [tensors.cast(value, types[name])], name=name)
        access.erase()


def _weight(first: Array, dtype: dtypes.DType) -> Weight:
    return Weight(dtype, first.shape, lambda: first)
