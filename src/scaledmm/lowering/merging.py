"""Joins linears that read the same activations, such as q, k and v, into one matmul whose result is sliced."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scaledmm.core.options import Options
from scaledmm.core.weights import Array, Weight
from scaledmm.formats.dtypes import F32, HIGH_PRECISION, DType
from scaledmm.formats.operands import Scale
from scaledmm.ir import dialect, tensors
from scaledmm.ir import program as ir
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_ops import tensor_type, torch_int
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.ir.views import viewed
from scaledmm.kernels import epilogue
from scaledmm.ops.matmul import Matmul, Role


@dataclass(frozen=True)
class _Linear:
    operation: mlir.Operation
    matmul: Matmul
    n: int
    weights: dict[Role, str]  # the names of B and of all that goes with it


def merge_linears(program: Program, options: Options) -> None:
    """For a GPU, where each matmul is a launch. A CPU runs independent matmuls side by side as they are."""
    if options.target.backend not in ("cuda", "rocm") or options.kernels != "tuned":
        return
    groups: dict[object, list[_Linear]] = defaultdict(list)
    for operation in program.operations(dialect.MATMUL):
        if linear := _with_constant_b(program, operation):
            given = [_identity(program, x) for role, x in dialect.arguments_of(operation).items() if role.of_a]
            groups[operation.block, replace(linear.matmul, n=None), *given].append(linear)
    for linears in groups.values():
        if len(linears) > 1 and sum(linear.n for linear in linears) * linears[0].matmul.k < 2**31:
            _merge(program, linears)


def _with_constant_b(program: Program, operation: mlir.Operation) -> _Linear | None:
    matmul, arguments = dialect.description_of(operation), dialect.arguments_of(operation)
    names = {role: dialect.weight_name(viewed(value)) or "" for role, value in arguments.items() if not role.of_a}
    if matmul.n is None or matmul.is_empty or matmul.dynamic_k or matmul.result not in HIGH_PRECISION:
        return None
    constant = matmul.b.constant and all(name in program.weights for name in names.values())
    return _Linear(operation, matmul, matmul.n, names) if constant else None


def _identity(program: Program, value: Value) -> object:
    """Each linear of a checkpoint has its own copy of a calibrated scale."""
    weight = program.weights.get(dialect.weight_name(viewed(value)) or "")
    return weight.load().tobytes() if weight and weight.shape in ((), (1,), (1, 1)) else viewed(value).raw


def _merge(program: Program, linears: Sequence[_Linear]) -> None:
    first, n = linears[0].matmul, sum(linear.n for linear in linears)
    with ir.before(linears[0].operation):
        arguments, result = dialect.arguments_of(linears[0].operation), first.result

        def joined(role: Role, width: int, part: Callable[[_Linear, Array], Array]) -> Value:
            return _joined(program, linears, role, (n, width) if role is Role.B else (n * width,), part)

        scale = first.b.scale
        merged = replace(first, n=n, b=replace(first.b, scale=scale and Scale(scale.dtype, 1, scale.block_k)))
        arguments[Role.B] = joined(Role.B, first.arguments[Role.B].shape[1] or 0, lambda x, b: b.reshape(x.n, -1))
        if scale:
            arguments[Role.B_SCALE] = joined(Role.B_SCALE, scale.grid(1, first.k)[1], _plain_scales)
        if first.bias:
            arguments[Role.BIAS] = joined(Role.BIAS, 1, lambda _, bias: bias.reshape(-1))
        rows = tensors.dim(to_builtin(arguments[Role.A]), 0) if first.m is None else first.m
        globals = {program.weights[x.weights[Role.B_GLOBAL]].load().tobytes() for x in linears if first.b.global_scale}
        if len(globals) > 1:
            merged = replace(merged, b=replace(merged.b, global_scale=False), bias=None, result=F32)
        product = dialect.described(merged, arguments, tensor((first.m, n), merged.result))
        if len(globals) > 1:
            factors = joined(Role.B_GLOBAL, 1, lambda x, number: np.repeat(number.reshape(1), x.n))
            product = epilogue.finished_tensor(first, [rows, n], product, arguments.get(Role.BIAS), [factors])
        whole = from_builtin(product, tensor_type((first.m, n), result))
        starts = itertools.accumulate((linear.n for linear in linears), initial=0)
        parts = [_part(whole, start, linear) for start, linear in zip(starts, linears, strict=False)]
    for linear, part in zip(linears, parts, strict=True):
        ir.replace(linear.operation, [part])


def _joined(
    program: Program,
    linears: Sequence[_Linear],
    role: Role,
    shape: tuple[int, ...],
    part: Callable[[_Linear, Array], Array],
) -> Value:
    weights = [program.weights[linear.weights[role]] for linear in linears]
    name, dtype = "|".join(linear.weights[role] for linear in linears) + f"/{role}", weights[0].dtype

    def load() -> Array:
        return np.concatenate([part(linear, weight.load()) for linear, weight in zip(linears, weights, strict=True)])

    program.weights[name] = Weight(dtype, shape, load)
    return dialect.weight(name, tensor(shape, dtype))


def _plain_scales(linear: _Linear, stored: Array) -> Array:
    """A row of them for each row of B."""
    scale, k = linear.matmul.b.scale, linear.matmul.k
    assert scale is not None
    offsets = scale.offset(np.arange(linear.n)[:, None], np.arange(scale.grid(1, k)[1]), linear.n, k)
    found: Array = stored.reshape(-1)[offsets.reshape(-1)]
    return found


def _part(whole: Value, start: int, linear: _Linear) -> Value:
    bounds, type = map(torch_int, (1, start, start + linear.n, 1)), linear.operation.result.type
    dtype: DType = linear.matmul.result
    part = to_builtin(
        emit("torch.aten.slice.Tensor", [whole, *bounds], tensor_type((linear.matmul.m, linear.n), dtype))
    )
    shape = (TorchTensor.of(type) or Type.of(type)).shape
    assert shape is not None
    return from_builtin(tensors.cast(part, tensor(shape, dtype)), type)
