"""A quantiser as whole-tensor operations, for matmuls whose kernel does not quantise by itself."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.formats.operands import Quantiser
from scaledmm.formats.packing import pack
from scaledmm.formats.rules import rule_of
from scaledmm.ir import tensors
from scaledmm.ir.types import F32, I8, I32, INDEX, Type, tensor
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.quantise import rules
from scaledmm.ops.matmul import QUANTISED_SIDES, Matmul, Role


@dataclass(frozen=True)
class Groups:
    count: int
    of_rows: Value  # int32; `count` for a row that is in no group

    def of(self, row: Value) -> Value:
        return tensors.extract(self.of_rows, row).to(INDEX).min(self.count - 1)


def with_quantised_operands(matmul: Matmul, arguments: dict[Role, Value]) -> dict[Role, Value]:
    """The arguments of `matmul.without_quantiser()`, from those of `matmul`."""
    made = dict(arguments)
    for elements, scales, calibration in QUANTISED_SIDES:
        if quantiser := matmul.operand(elements).quantiser:
            made[elements], made[scales] = quantise(arguments[elements], quantiser, arguments.get(calibration))
    needed = matmul.without_quantiser().arguments
    return {role: tensors.cast(made[role], tensor(item.shape, item.dtype)) for role, item in needed.items()}


def quantise(
    x: Value, quantiser: Quantiser, calibration: Value | None, groups: Groups | None = None
) -> tuple[Value, Value]:
    """The elements [M, stored K] and the flat plain scales of `x` [M, K]. `calibration` has the shape [1].

    Each of `groups` is quantised as a tensor of its own. There is then a calibration a group, and a scale a row.
    """
    scale, element, (rows, k) = rule_of(quantiser).scale, rule_of(quantiser).element, tensors.sizes(x)
    assert isinstance(k, int)
    block, size = scale.block_k or k, element.stored_size(element.group)
    per_row = scale.block_rows is not None or groups is not None
    largest = _largest(x, quantiser, block, per_row)
    if groups is not None and scale.block_rows is None:
        largest = _largest_of_own_group(largest, groups)

    def own_calibration() -> Value | None:
        if calibration is None:
            return None
        return tensors.extract(calibration, 0 if groups is None else groups.of(tensors.loop_index(0)))

    def scale_of(magnitude: Value) -> tuple[Value, Value]:
        return rules.block_scale(quantiser, magnitude, own_calibration())

    stored = tensors.elementwise([largest], Type(scale.dtype.storage), lambda magnitude: scale_of(magnitude)[0])
    factors = tensors.elementwise([largest], F32, lambda magnitude: scale_of(magnitude)[1])

    def byte(row: Value, column: Value) -> Value:
        first = column // size * element.group
        factor = tensors.extract(factors, row if per_row else 0, first // block)
        values = [codecs.decode(tensors.extract(x, row, first + i), quantiser.source) for i in range(element.group)]
        found, *later = pack([rules.element_code(quantiser, value, factor) for value in values], element)
        for index, other in enumerate(later, 1):
            found = select((column % size).eq(index), other, found)
        return found

    scale_rows, blocks = tensors.sizes(stored)
    return tensors.generate([rows, element.stored_size(k)], I8, byte), tensors.reshape(stored, [scale_rows * blocks])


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


def _largest_of_own_group(of_rows: Value, groups: Groups) -> Value:
    def widen(group: Value, magnitude: Value, most: Value) -> Value:
        return select(group.to(INDEX).eq(tensors.loop_index(0)), most.max(magnitude), most)

    rows = tensors.dim(of_rows, 0)
    inputs = [(groups.of_rows, "r"), (tensors.reshape(of_rows, [rows]), "r")]
    largest = tensors.generic(inputs, (tensors.full([groups.count], 0, I32), "g"), widen)
    return tensors.generate([rows, 1], I32, lambda row, _: tensors.extract(largest, groups.of(row)))
