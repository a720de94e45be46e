"""Turns each described matmul into a call of its kernel's function, and repacks constant weights for it."""

from __future__ import annotations

import functools
import math

from scaledmm import dtypes
from scaledmm.description import Matmul, Role
from scaledmm.errors import Diagnostic, Origin, UnsupportedProgramError
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, origin, replace
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, as_value
from scaledmm.lowering.kernel import Packing
from scaledmm.lowering.quantise.tensors import quantise
from scaledmm.lowering.selection import Choice, choose
from scaledmm.options import Options
from scaledmm.recipes import recipe_name
from scaledmm.weights import Array, Weight

Arguments = dict[Role, Value]


def bind_kernels(program: Program, options: Options) -> list[dict[str, object]]:
    """Returns a row for each matmul, which a compiled folder keeps for `inspect`."""
    rows: list[dict[str, object]] = []
    choice_for = functools.cache(lambda matmul: choose(matmul, options))
    functions: dict[Matmul, mlir.Operation] = {}
    for operation in program.operations(dialect.MATMUL):
        matmul, given = dialect.description_of(operation), dialect.matmul_arguments(operation)
        choice, sizes = choice_for(matmul), {"m": matmul.m, "n": matmul.n, "k": matmul.k}
        rows.append({"layer": origin(operation).layer, "recipe": recipe_name(matmul), **sizes, "kernel": choice.label})
        with before(operation):
            arguments = _checked(matmul, {role: to_builtin(value) for role, value in given.items()}, origin(operation))
            _require_addressable(arguments, matmul.k, origin(operation), on_each_call=options.target.backend != "cpu")
            if choice.matmul != matmul:
                arguments = _quantised(matmul, arguments)
            if choice.kernel.packing:
                arguments[Role.B] = _packed(program, matmul, given, choice.kernel.packing)
                arguments.pop(Role.B_SCALE, None)
            if choice.matmul not in functions:
                functions[choice.matmul] = _define(f"scaledmm_matmul_{len(functions)}", choice, arguments)
            (result,) = control.call(functions[choice.matmul], list(arguments.values()))
            replace(operation, [_as_type(result, operation.result.type)])
    erase_dead(program)
    return rows


def _define(symbol: str, choice: Choice, arguments: Arguments) -> mlir.Operation:
    def body(*values: Value) -> list[Value]:
        return [choice.kernel.build(symbol, dict(zip(arguments, values, strict=True)))]

    return control.function(symbol, [value.type for value in arguments.values()], body)


def _checked(matmul: Matmul, given: Arguments, where: Origin) -> Arguments:
    """The arguments in the kernel's shapes. A size that the verifier could not know is checked on each call."""
    m = tensors.dim(given[Role.A], 0) if matmul.m is None else matmul.m
    n = tensors.dim(given[Role.B], 0) if matmul.n is None else matmul.n
    arguments = {}
    for role, argument in matmul.arguments.items():
        value, type = given[role], tensor(argument.shape, argument.dtype)
        rows, scale = m if role.of_a else n, matmul.operand(role).scale
        if role in (Role.A, Role.B):
            for axis, size in enumerate(argument.shape):
                if size is not None:
                    _require_size(tensors.dim(value, axis), size, where, f"axis {axis} of {role} must be {size}")
        else:
            count = argument.shape[0] or (rows if role is Role.BIAS or scale is None else scale.size(rows, matmul.k))
            found = math.prod(tensors.sizes(value))
            _require_size(found, count, where, f"{role} has the wrong number of elements for the operands' sizes")
            value = tensors.reshape(value, [count])
        arguments[role] = tensors.cast(value, type)
    return arguments


def _require_size(found: tensors.Size, needed: tensors.Size, where: Origin, fault: str) -> None:
    if isinstance(found, Value) or isinstance(needed, Value):
        control.require(as_value(found).eq(needed), str(Diagnostic(where, fault)))


def _require_addressable(arguments: Arguments, k: int, where: Origin, on_each_call: bool) -> None:
    """GPU kernels index with 32 bits. A CPU's use 64, and are spared a check that would split their command buffer."""
    m, n = tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 0)
    for name, count in ("M x K", m * k), ("N x K", n * k), ("M x N", m * n):
        fault = Diagnostic(where, f"{name} must be under 2^31 elements; split the matmul, or the batch")
        if isinstance(count, int) and count >= 2**31:
            raise UnsupportedProgramError(fault)
        if isinstance(count, Value) and on_each_call:
            control.require(count < 2**31, str(fault))


def _quantised(matmul: Matmul, arguments: Arguments) -> Arguments:
    assert matmul.a.quantiser is not None
    elements, scales = quantise(arguments[Role.A], matmul.a.quantiser, matmul.a, arguments.get(Role.A_CALIBRATION))
    made = arguments | {Role.A: elements, Role.A_SCALE: scales}
    needed = matmul.without_quantiser().arguments
    return {role: tensors.cast(made[role], tensor(item.shape, item.dtype)) for role, item in needed.items()}


def _packed(program: Program, matmul: Matmul, given: Arguments, packing: Packing) -> Value:
    names = [str(dialect.weight_name(given[role])) for role in (Role.B, Role.B_SCALE) if role in given]
    elements, *scales = (program.weights[name] for name in names)

    def load() -> Array:
        return packing.pack(elements.load(), scales[0].load().reshape(-1) if scales else None)

    scale = matmul.b.scale
    reading = [f"{scale.block_rows}x{scale.block_k}.{scale.layout.name}"] if scale else []
    name = "+".join([*names, *reading, packing.name])
    program.weights[name] = Weight(dtypes.U8, (packing.nbytes,), load)
    return dialect.weight(name, tensor((packing.nbytes,), dtypes.U8))


def _as_type(result: Value, type: mlir.Type) -> Value:
    torch_type = TorchTensor.of(type)
    shape = Type.of(type).shape if torch_type is None else torch_type.shape
    assert shape is not None
    return from_builtin(tensors.cast(result, tensor(shape, result.type.element)), type)
