"""The matmul without Triton: a contraction in the form that IREE's code generator maps to a matrix unit.

B is decoded inside the contraction's launch, so no high-precision copy of it exists. A is decoded once, before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import control, tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F16, F32, I16, I32, Type
from scaledmm.ir.values import Value, emit
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu.matmul import flow, operands
from scaledmm.kernels.gpu.matmul.decoders import lead, times_block_scales, without_lead
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand, storage
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement, padded_rows
from scaledmm.kernels.gpu.matmul.product import stored_result
from scaledmm.ops.matmul import Role

Indexed = tuple[Value, str]  # a tensor and the letters that index it; r counts blocks along K, and s is within one
_UNIT_ROWS, _TILE_ROWS = 16, 128
_BLOCKS_AT_ONCE = 8


@dataclass(frozen=True)
class _Rows:
    """M or N, padded. IREE keeps a dynamic size on the matrix units only as a dynamic count of static tiles."""

    shape: tuple[Size, ...]
    letters: str

    @property
    def count(self) -> Size:
        return math.prod(self.shape[1:], start=self.shape[0])


def _rows(size: Size, tile: int, letters: str) -> _Rows:
    if isinstance(size, int):
        return _Rows((padded_rows(size),), letters[1])
    return _Rows((ceil_div(size, tile), tile), letters)


def build(plan: GpuPlan, arguments: Mapping[Role, Value], few_rows: bool) -> Value:
    m, n = operands.result_sizes(plan.matmul, arguments)
    if isinstance(count := m * n, int):
        return _product(plan, arguments, few_rows)
    # Drivers refuse to launch an empty grid.
    nothing = tensors.empty([m, n], storage(plan.matmul.result))
    return control.when(count > 0, lambda: [_product(plan, arguments, few_rows)], lambda: [nothing], [nothing.type])[0]


def _product(plan: GpuPlan, arguments: Mapping[Role, Value], few_rows: bool) -> Value:
    matmul = plan.matmul
    m, n = operands.result_sizes(matmul, arguments)
    rows, columns = _rows(m, _UNIT_ROWS if few_rows else _TILE_ROWS, "tm"), _rows(n, _TILE_ROWS, "un")
    a = operands.arrange(plan, matmul.a, arguments[Role.A], arguments.get(Role.A_SCALE), rows.count)
    b = operands.arrange_b(plan, arguments, columns.count)
    sides = _Tiled(plan, a, rows, 1 / plan.shift).decoded_ahead(), _Tiled(plan, b, columns, plan.shift)
    if plan.leads_with_scale:
        sides[1].lead_with(arguments.get(Role.B_GLOBAL))
    shape, letters = [*rows.shape, *columns.shape], rows.letters + columns.letters
    finish = _epilogue(plan, sides, arguments)
    if plan.sums_blocks:
        result = finish(_sum_by_blocks(plan, sides, shape, letters))
    else:
        result = flow.one_launch(shape, storage(matmul.result), lambda: finish(_contract(plan, sides, shape, letters)))
    return tensors.part(tensors.reshape(result, [rows.count, columns.count]), [0, 0], [m, n])


class _Tiled:
    """An operand's tensors, in the shapes that the contraction indexes."""

    def __init__(self, plan: GpuPlan, side: DeviceOperand, rows: _Rows, gain: float) -> None:
        self.plan, self.operand, self.rows, self.gain = plan, side.operand, rows, gain
        self.scaling = plan.scaling(side.operand)
        element = side.operand.element
        depth = [plan.padded_k // plan.block, plan.block] if plan.block else [plan.padded_k]
        type = Type(element.mlir) if plan.decoded is None else Type("i4") if element.per_byte > 1 else storage(element)
        self.elements = flow.view(side.elements, [*rows.shape, *depth], type), rows.letters + "rs"[-len(depth) :]
        self.ready = plan.decoded in (None, element) and self.scaling is not ScalePlacement.ELEMENTS
        self.scales = self._scales(side, depth[0])
        self.leading: tuple[Indexed, dtypes.DType] | None = None  # the factor by whose `lead` it is decoded

    def lead_with(self, global_scale: Value | None) -> None:
        if self.scales and self.scaling is not ScalePlacement.ELEMENTS:
            self.leading = self.scales, _scale_type(self)
        elif global_scale is not None:
            self.leading = (tensors.reshape(global_scale, []), ""), dtypes.F32

    def _scales(self, side: DeviceOperand, blocks: int) -> Indexed | None:
        scale, rows = side.operand.scale, self.rows
        if scale is None or side.scales is None:
            return None
        if self.scaling is ScalePlacement.RESULT:
            shape, letters = ((), "") if operands.is_single(scale) else (rows.shape, rows.letters)
            return tensors.reshape(side.scales, shape), letters
        type = Type(scale.dtype.mlir) if self.scaling is ScalePlacement.UNIT else storage(scale.dtype)
        return flow.view(side.scales, [*rows.shape, blocks], type), rows.letters + "r"

    def decoded_ahead(self) -> _Tiled:
        if not self.ready and self.plan.decoded:
            value, letters = self.elements
            decoded = flow.one_launch(self._sizes(value), storage(self.plan.decoded), lambda: self.for_unit()[0])
            self.elements, self.ready = (decoded, letters), True
        return self

    def for_unit(self, blocks: tuple[Value, int] | None = None) -> Indexed:
        """The elements as the unit takes them: all, or those of some blocks, given as the first and a count."""
        elements = self.cut(self.elements, blocks)
        if self.ready or self.plan.decoded is None:
            return elements
        folded = [self.cut(self.scales, blocks)] if self.scales and self.scaling is ScalePlacement.ELEMENTS else []
        folded += [self.cut(self.leading[0], blocks)] if self.leading else []
        output = tensors.empty(self._sizes(elements[0]), storage(self.plan.decoded)), elements[1]
        return tensors.generic([elements, *folded], output, self._decode), elements[1]

    def cut(self, tensor: Indexed, blocks: tuple[Value, int] | None) -> Indexed:
        if blocks is None:
            return tensor
        value, letters = tensor
        starts: list[Size] = [blocks[0] if letter == "r" else 0 for letter in letters]
        shape = self._sizes(value)
        shape[letters.index("r")] = blocks[1]
        return tensors.part(value, starts, shape), letters

    def _sizes(self, value: Value) -> list[Size]:
        return [*self.rows.shape, *(size or 0 for size in value.type.shape[len(self.rows.shape) :])]

    def _decode(self, code: Value, *rest: Value) -> Value:
        element = self.operand.element
        value = _decode_fp4(code) if element == dtypes.E2M1 else codecs.decode(code, element)
        if self.scaling is ScalePlacement.ELEMENTS and self.operand.scale:
            value *= codecs.decode(rest[0], self.operand.scale.dtype) * self.gain
        if self.leading:
            value *= lead(codecs.decode(rest[-2], self.leading[1]))
        type = rest[-1].type
        # The value is exact in bfloat16, so its upper half is all of it.
        return (value.bitcast(I32) >> 16).to(I16).bitcast(type) if self.plan.decoded == dtypes.BF16 else value.to(type)


def _decode_fp4(code: Value) -> Value:
    """In half the operations of `codecs.decode`: set into a float16's fields, a code is its value times 2^-14."""
    bits = code.to(I16)
    return (bits << 12 & 0x8000 | bits << 9 & 0x0E00).bitcast(F16).to(F32) * 2.0**14


def _contract(
    plan: GpuPlan, sides: Sequence[_Tiled], shape: list[Size], letters: str, blocks: tuple[Value, int] | None = None
) -> Value:
    inputs = [side.for_unit(blocks) for side in sides]
    inputs += [side.scales for side in sides if side.scales and side.scaling is ScalePlacement.UNIT]

    def accumulate(a: Value, b: Value, *rest: Value) -> Value:
        *scales, total = rest
        if scales:
            a, b = (emit("arith.scaling_extf", pair, F32) for pair in zip((a, b), scales, strict=True))
        return total + _widen(a) * _widen(b)

    return tensors.generic(inputs, (tensors.full(shape, 0, F32), letters), accumulate)


def _widen(value: Value) -> Value:
    return value if value.type == F32 else emit("arith.extf", [value], F32)


def _sum_by_blocks(plan: GpuPlan, sides: Sequence[_Tiled], shape: list[Size], letters: str) -> Value:
    """IREE cannot rescale an accumulator inside its K loop, so a few blocks' sums at a time pass through memory."""
    assert plan.block is not None
    blocks = plan.padded_k // plan.block
    count = max(divisor for divisor in range(1, _BLOCKS_AT_ONCE + 1) if blocks % divisor == 0)
    scaled = [side for side in sides if side.scaling is ScalePlacement.BLOCK_SUMS]

    def add_block(block_sum: Value, *rest: Value) -> Value:
        *scales, total = rest
        return total + times_block_scales(plan, block_sum, list(zip(scales, map(_scale_type, scaled), strict=True)))

    def step(first: Value, total: Value) -> list[Value]:
        group, wider = (first, count), [count, *shape]
        sums = flow.one_launch(wider, F32, lambda: _contract(plan, sides, wider, "r" + letters, group))
        scales = [side.cut(side.scales, group) for side in scaled if side.scales]
        return [tensors.generic([(sums, "r" + letters), *scales], (total, letters), add_block)]

    return control.loop(0, blocks, count, step, [tensors.full(shape, 0, F32)])[0]


def _scale_type(side: _Tiled) -> dtypes.DType:
    assert side.operand.scale is not None
    return side.operand.scale.dtype


def _epilogue(plan: GpuPlan, sides: Sequence[_Tiled], arguments: Mapping[Role, Value]) -> Callable[[Value], Value]:
    """Prepares what is left to apply to the sums, and returns the function that applies it and rounds."""
    matmul, rows, columns = plan.matmul, sides[0].rows, sides[1].rows
    terms = [
        (side.scales, _scale_type(side)) for side in sides if side.scales and side.scaling is ScalePlacement.RESULT
    ]
    for role in (Role.A_GLOBAL, Role.B_GLOBAL):
        if role in arguments:
            terms.append(((tensors.reshape(arguments[role], []), ""), dtypes.F32))
    if matmul.bias:
        column = tensors.reshape(arguments[Role.BIAS], [tensors.dim(arguments[Role.BIAS], 0), 1])
        bias = tensors.reshape(operands.padded_matrix(column, columns.count, 1), columns.shape)
        terms.append(((bias, columns.letters), matmul.bias))

    def element(total: Value, *rest: Value) -> Value:
        factors = [codecs.decode(value, dtype) for value, (_, dtype) in zip(rest, terms, strict=False)]
        if plan.leads_with_scale and not plan.sums_blocks:
            factors[0] = without_lead(factors[0])
        return stored_result(matmul, total, factors)

    def finish(sums: Value) -> Value:
        letters = rows.letters + columns.letters
        output = tensors.empty([*rows.shape, *columns.shape], storage(matmul.result))
        return tensors.generic([(sums, letters), *(tensor for tensor, _ in terms)], (output, letters), element)

    return finish
