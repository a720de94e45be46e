"""A quantiser as whole-tensor operations, for matmuls whose kernel does not quantise by itself."""

from __future__ import annotations

from scaledmm.core.layouts import ceil_div
from scaledmm.core.operands import Operand, Quantiser
from scaledmm.ir import tensors
from scaledmm.ir.types import F32, I8, I32, Type, tensor
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.quantise import rules
from scaledmm.ops.matmul import Matmul, Role


def with_quantised_a(matmul: Matmul, arguments: dict[Role, Value]) -> dict[Role, Value]:
    """The arguments of `matmul.without_quantiser()`, from those of `matmul`."""
    assert matmul.a.quantiser is not None
    elements, scales = quantise(arguments[Role.A], matmul.a.quantiser, matmul.a, arguments.get(Role.A_CALIBRATION))
    made = arguments | {Role.A: elements, Role.A_SCALE: scales}
    needed = matmul.without_quantiser().arguments
    return {role: tensors.cast(made[role], tensor(item.shape, item.dtype)) for role, item in needed.items()}


def quantise(x: Value, quantiser: Quantiser, operand: Operand, calibration: Value | None) -> tuple[Value, Value]:
    """The elements [M, stored K] and the flat plain scales of `x` [M, K]. `calibration` has the shape [1]."""
    scale, (rows, k) = operand.scale, tensors.sizes(x)
    assert scale is not None and isinstance(k, int)
    block, per_byte = scale.block_k or k, operand.element.per_byte
    largest = _largest(x, quantiser, block, per_row=scale.block_rows is not None)

    def scale_of(magnitude: Value) -> tuple[Value, Value]:
        return rules.block_scale(quantiser, magnitude, None if calibration is None else tensors.extract(calibration, 0))

    stored = tensors.elementwise([largest], Type(scale.dtype.storage), lambda magnitude: scale_of(magnitude)[0])
    factors = tensors.elementwise([largest], F32, lambda magnitude: scale_of(magnitude)[1])

    def byte(row: Value, column: Value) -> Value:
        first = column * per_byte
        factor = tensors.extract(factors, 0 if scale.block_rows is None else row, first // block)
        values = [codecs.decode(tensors.extract(x, row, first + i), quantiser.source) for i in range(per_byte)]
        low, *high = (rules.element_code(quantiser, value, factor) for value in values)
        return low | high[0] << 4 if high else low

    scale_rows, blocks = tensors.sizes(stored)
    return tensors.generate([rows, k // per_byte], I8, byte), tensors.reshape(stored, [scale_rows * blocks])


def _largest(x: Value, quantiser: Quantiser, block: int, per_row: bool) -> Value:
    """Each block's largest magnitude, as [rows or 1, blocks]."""
    rows, k = tensors.sizes(x)
    assert isinstance(k, int)
    blocks = ceil_div(k, block)

    def element(row: Value, index: Value, offset: Value) -> Value:
        column = index * block + offset
        return tensors.extract(x, row, select(column < k, column, k - 1))

    whole = k % block == 0
    blocked = (
        tensors.reshape(x, [rows, blocks, block])
        if whole
        else tensors.generate([rows, blocks, block], x.type.element, element)
    )
    largest = tensors.generic(
        [(blocked, "rbi")],
        (tensors.full([rows, blocks], 0, I32), "rb"),
        lambda value, most: most.max(rules.magnitude(codecs.decode(value, quantiser.source))),
    )
    if per_row:
        return largest
    overall = tensors.generic([(largest, "rb")], (tensors.full([blocks], 0, I32), "b"), Value.max)
    return tensors.reshape(overall, [1, blocks])
