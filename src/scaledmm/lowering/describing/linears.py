"""Linear layers that take high-precision activations, as descriptions. Their weights may be quantised."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.formats.dtypes import BY_NAME, HIGH_PRECISION, DType
from scaledmm.formats.operands import Operand, Quantiser, Scale
from scaledmm.formats.rules import RULES, Rule
from scaledmm.ir import constants, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import OPAQUE, dtype_of, integer, is_none, literal, name_of, shape_of, text
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.ops.matmul import Matmul, Role


@dataclass(frozen=True)
class _Linear:
    """`x @ weight.T + bias`, with the weight's scales if it has any."""

    x: Value
    weight: Value
    bias: Value | None = None
    k_first: bool = False  # whether the weight is still [K, N]
    scale: Scale | None = None
    scales: Value | None = None
    global_scale: Value | None = None
    rule: Rule | None = None  # by which x is quantised
    element: DType | None = None  # of the weight, if torch lacks it


def describe_linears(program: Program) -> None:
    """Replaces each linear with a constant weight by `scaledmm.matmul`. Other products are left to IREE."""
    for operation in program.operations(*_READERS):
        linear = _READERS[operation.name](operation)
        if linear and (linear.scale or _fits_a_kernel(linear)):
            with before(operation):
                result = _matmul(program, linear, Value(operation.result))
            replace(operation, [result])


def describe_weight_only(program: Program) -> None:
    """Only scaledmm's own linears, whose inputs are matrices. They stay on Torch tensors, as the exporter needs."""
    for operation in program.operations(OPAQUE):
        if linear := _read_weight_only(operation):
            with before(operation):
                description, arguments = _describe(linear, linear.x, linear.weight, shape_of(linear.x)[0])
                replace(operation, [dialect.described(description, arguments, operation.result.type)])


def _read_linear(operation: mlir.Operation) -> _Linear:
    x, weight, bias = operands(operation)
    return _Linear(x, weight, _optional(bias))


def _read_product(operation: mlir.Operation) -> _Linear:
    x, weight = operands(operation)
    return _Linear(x, weight, k_first=True)


def _read_addmm(operation: mlir.Operation) -> _Linear | None:
    bias, x, weight, beta, alpha = operands(operation)
    return _Linear(x, weight, bias, k_first=True) if literal(beta) == literal(alpha) == 1 else None


def _read_weight_only(operation: mlir.Operation) -> _Linear | None:
    if name_of(operation) != dialect.WEIGHT_ONLY:
        return None
    x, weight, scales, global_scale, bias, block_rows, block_k, *optional = operands(operation)
    if _optional(scales) is None:
        return _Linear(x, weight, _optional(bias))
    scale = Scale(_dtype(scales), integer(block_rows), integer(block_k))
    rule_name, element_name = (*map(text, optional), None, None)[:2]
    rule, element = RULES[rule_name] if rule_name else None, BY_NAME[element_name] if element_name else None
    return _Linear(x, weight, _optional(bias), False, scale, scales, _optional(global_scale), rule, element)


_READERS: dict[str, Callable[[mlir.Operation], _Linear | None]] = {
    "torch.aten.linear": _read_linear,
    "torch.aten.mm": _read_product,
    "torch.aten.matmul": _read_product,
    "torch.aten.addmm": _read_addmm,
    OPAQUE: _read_weight_only,
}


def _fits_a_kernel(linear: _Linear) -> bool:
    """Whether the weight is a constant matrix, everything is a high-precision float, and the bias is one row."""
    values = [value for value in (linear.x, linear.weight, linear.bias) if value is not None]
    if not all(dtype_of(value) in HIGH_PRECISION and shape_of(value) for value in values):
        return False
    shape = shape_of(linear.weight)
    if dialect.weight_name(linear.weight) is None or len(shape) != 2 or not all(shape):
        return False
    n, k = shape[::-1] if linear.k_first else shape
    return shape_of(linear.x)[-1] == k and (linear.bias is None or shape_of(linear.bias) in ((n,), (1, n)))


def _matmul(program: Program, linear: _Linear, result: Value) -> Value:
    weight = constants.transposed(program, linear.weight) if linear.k_first else linear.weight
    (*batch, k), (n, _) = shape_of(linear.x), shape_of(weight)
    assert k is not None and n is not None
    x = to_builtin(linear.x)
    leading = tensors.sizes(x)[:-1]
    rows = tensors.reshape(x, [functools.reduce(operator.mul, leading, 1), k]) if len(batch) != 1 else x
    description, arguments = _describe(linear, rows, weight, rows.type.shape[0])
    product = dialect.described(description, arguments, tensors.shaped([tensors.dim(rows, 0), n], x.type.element))
    product = tensors.reshape(product, [*leading, n]) if len(batch) != 1 else product
    return from_builtin(tensors.cast(product, tensor(shape_of(result), x.type.element)), result.raw.type)


def _describe(linear: _Linear, rows: Value, weight: Value, m: int | None) -> tuple[Matmul, dict[Role, Value]]:
    k, n = shape_of(linear.x)[-1], shape_of(weight)[0]
    assert k is not None
    constant = all(dialect.weight_name(value) for value in (weight, linear.scales) if value is not None)
    description = Matmul(
        _activations(linear),
        Operand(linear.element or _dtype(weight), linear.scale, linear.global_scale is not None, constant),
        m,
        n,
        k,
        result=_dtype(linear.x),
        bias=None if linear.bias is None else _dtype(linear.bias),
    )
    given = {Role.B_SCALE: linear.scales, Role.B_GLOBAL: linear.global_scale, Role.BIAS: linear.bias}
    arguments = {Role.A: rows, Role.B: weight} | {role: value for role, value in given.items() if value is not None}
    return description, arguments


def _activations(linear: _Linear) -> Operand:
    rule, dtype = linear.rule, _dtype(linear.x)
    return Operand(rule.element, rule.scale, quantiser=Quantiser(rule.name, dtype)) if rule else Operand(dtype)


def _optional(value: Value) -> Value | None:
    return None if is_none(value) else value


def _dtype(value: Value) -> DType:
    dtype = dtype_of(value)
    assert dtype is not None
    return dtype
