"""Changed buffers and caches as TOSA's variables, which hold only float32, float16 and int8."""

from __future__ import annotations

import math

import numpy as np

from scaledmm.core.weights import Array, number_type
from scaledmm.errors import Diagnostic, InputError, Origin
from scaledmm.exporter import bridge, constants, notes
from scaledmm.exporter.validation import refusal
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BOOL, F16, F32, I8, I16, I32, I64, U8, DType
from scaledmm.importer.dialect.entry_point import spec_of_type
from scaledmm.ir import cache_checksums, control, dialect, tosa, types, variables
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, origin, replace
from scaledmm.ir.values import Value, emit, scalar_attribute
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.ops import registry

_CACHED = [op.ir_name for op in registry.CACHED]
_AS_BYTES = (I16, I32, I64)
# What holds each of the other types exactly.
_HOLDERS = {F32: F32, dtypes.BF16: F32, F16: F16, **dict.fromkeys(tosa.ORDINARY_FP8, F16), I8: I8, U8: I8, BOOL: I8}


def faults(program: Program) -> list[Diagnostic]:
    """The state that TOSA cannot keep."""
    found = []
    for name, type in dialect.declared_state(program).items():
        spec = spec_of_type(name, type)
        if spec.dtype not in (*_HOLDERS, *_AS_BYTES) or not all(spec.shape):
            found.append(Diagnostic(Origin(), f"the program changes {name!r}, a {spec}, which no variable can hold"))
    for operation in program.operations(*_CACHED):
        meaning = KERNELS[dialect.op_of(operation)].cached_tosa
        if meaning is None or not meaning.says(dialect.description_of(operation)):
            found.append(Diagnostic(origin(operation), f"{operation.name} has no TOSA"))
        elif None in bridge.builtin_type(operation.result, operation).shape:
            found.append(Diagnostic(origin(operation), f"{operation.name} has TOSA only for a static number of tokens"))
    return found


def bridge_state(program: Program) -> None:
    """Gives the ops on state builtin tensors, so that the conversion of the Torch ops lets them be."""
    if found := faults(program):
        raise refusal(*found)
    for operation in program.operations(dialect.STATE_LOAD, dialect.STATE_STORE, *_CACHED):
        with before(operation):
            for index, value in enumerate(operands(operation)):
                operation.operands[index] = bridge.to_tosa(value, operation).raw
            if len(operation.results):
                attributes = {key: operation.attributes[key] for key in operation.attributes}
                type = bridge.builtin_type(operation.result, operation)
                bridge.replace_by_tosa(operation, emit(operation.name, operands(operation), type, **attributes))


def write_variables(program: Program) -> None:
    lines: dict[str, str] = {}
    for operation in program.operations(*_CACHED):
        with before(operation):
            replace(operation, [_cached(operation, lines)])
    specs = {name: spec_of_type(name, type) for name, type in dialect.declared_state(program).items()}
    for operation in program.operations(dialect.STATE_LOAD, dialect.STATE_STORE):
        spec = specs[name := operation.attributes["name"].value]
        shape = [int(size or 0) for size in spec.shape]
        with before(operation):
            if name not in lines:
                if name not in program.weights:
                    raise InputError(f"the IR refers to state {name!r} that it does not hold; give the program itself")
                first = _first_value(program.weights[name].load(), spec.dtype)
                variables.declare(name, constants.literal(first, _variable_type(spec.dtype, shape)))
                held = ", its bytes in a row, the lowest first" * (spec.dtype in _AS_BYTES)
                lines[name] = f"Variable {name}, {_variable_type(spec.dtype, shape)}, holds a {spec}{held}."
            if operation.name == dialect.STATE_STORE:
                variables.write(name, _held(operands(operation)[0], spec.dtype))
                operation.erase()
            else:
                value = variables.read(name, _variable_type(spec.dtype, shape))
                replace(operation, [tosa.reshape(_restored(value, spec.dtype), shape)])
    for declaration in program.at_top(dialect.STATE):
        declaration.erase()
    notes.attach(program, list(lines.values()))


def _cached(operation: mlir.Operation, lines: dict[str, str]) -> Value:
    description, meaning = dialect.description_of(operation), KERNELS[dialect.op_of(operation)].cached_tosa
    assert meaning is not None
    given, caches = dialect.arguments_of(operation), meaning.caches(description)
    names = dict(zip(caches, dialect.caches_of(operation), strict=True))
    for role, cache in caches.items():
        type = types.tensor(cache.shape, _HOLDERS[cache.dtype])
        if not control.is_defined(names[role]):
            variables.declare(names[role], variables.zeros(type))
        lines[names[role]] = f"Variable {names[role]}, {type}, is a cache of {cache.dtype} {role}."
        given[role] = variables.read(names[role], type)
    result, updated = meaning.build(description, given)
    for role, value in updated.items():
        variables.write(names[role], value)
    cache_checksums.add_mark(result, cache_checksums.Marked(description, given, updated, origin(operation).layer))
    return result


def _variable_type(dtype: DType, shape: list[int]) -> types.Type:
    if dtype in _AS_BYTES:
        return types.tensor((math.prod(shape), np.dtype(dtype.numpy).itemsize), I8)
    return types.tensor(tuple(shape), _HOLDERS[dtype])


def _first_value(stored: Array, dtype: DType) -> Array:
    return stored.view(number_type(dtype)).astype(_HOLDERS[dtype].numpy) if dtype.encoding else stored


def _held(value: Value, dtype: DType) -> Value:
    if dtype not in _AS_BYTES:
        return value if dtype == U8 else tosa.cast(value, _HOLDERS[dtype])
    wide, count = I64 if dtype == I64 else I32, np.dtype(dtype.numpy).itemsize
    column = Numbers(tosa.reshape(value, [math.prod(size or 0 for size in value.type.shape), 1])).to(wide)
    return column.combine("logical_right_shift", _row([8 * byte for byte in range(count)], wide)).to(I32, I8).value


def _restored(value: Value, dtype: DType) -> Value:
    if dtype not in _AS_BYTES:
        return value if dtype == U8 else tosa.cast(value, dtype)
    wide, count = I64 if dtype == I64 else I32, np.dtype(dtype.numpy).itemsize
    digits = Numbers(value).to(I32, wide).combine("bitwise_and", _row([255] * (count - 1) + [-1], wide))  # -1: the sign
    terms = (digits * _row([256**byte for byte in range(count)], wide)).value
    type = types.tensor((terms.type.shape[0], 1), wide)
    return tosa.cast(emit("tosa.reduce_sum", [terms], type, axis=scalar_attribute(1, types.I32)), dtype)


def _row(numbers: list[int], dtype: DType) -> Numbers:
    return Numbers(tosa.const(numbers, types.tensor((1, len(numbers)), dtype)))
