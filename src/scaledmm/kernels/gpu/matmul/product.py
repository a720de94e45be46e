"""One launch of a matmul whose operands are ready, and what turns its sums into the result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from scaledmm.formats.dtypes import F32, DType
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs, epilogue
from scaledmm.kernels.gpu.matmul import operands
from scaledmm.kernels.gpu.matmul.decoders import without_lead
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement
from scaledmm.kernels.gpu.matmul.tiles import Tile
from scaledmm.kernels.kernel import Rows
from scaledmm.ops.matmul import Role
from scaledmm.targets.gpu import Gpu

_MOST_SPLITS = 24


@dataclass(frozen=True)
class Term:
    """A factor of the finished sums, or the bias."""

    tensor: Value  # flat
    dtype: DType
    axis: int | None  # of the result, along which it varies
    leads: bool = False  # whether B was decoded times its `lead`

    def value(self, stored: Value) -> Value:
        factor = codecs.decode(stored, self.dtype)
        return without_lead(factor) if self.leads else factor


@dataclass(frozen=True)
class Product:
    plan: GpuPlan
    gpu: Gpu
    tile: Tile
    rows: Rows
    a: DeviceOperand
    b: DeviceOperand
    arguments: Mapping[Role, Value]
    may_split: bool

    @property
    def sizes(self) -> tuple[Size, Size]:
        return operands.result_sizes(self.plan.matmul, self.arguments)

    def splits(self, steps: int) -> int:
        """Among how many blocks K's `steps` are divided, so that every multiprocessor has work."""
        if not self.may_split or self.plan.matmul.n is None:
            return 1
        return min(ceil_div(self.gpu.multiprocessors, ceil_div(self.plan.matmul.n, self.tile.x)), steps, _MOST_SPLITS)

    def terms(self) -> list[Term]:
        """The bias comes last."""
        found, leads = [], self.plan.leads_with_scale and not self.plan.sums_blocks
        for axis, side in enumerate((self.a, self.b)):
            scale = side.operand.scale
            if scale and side.scales is not None and self.plan.scaling(side.operand) is ScalePlacement.RESULT:
                flat = tensors.reshape(side.scales, [tensors.dim(side.scales, 0)])
                found.append(Term(flat, scale.dtype, None if operands.is_single(scale) else axis))
        found += [Term(self.arguments[r], F32, None) for r in (Role.A_GLOBAL, Role.B_GLOBAL) if r in self.arguments]
        if leads:  # A has no scale, so this is B's
            found[0] = replace(found[0], leads=True)
        bias = self.plan.matmul.bias
        return found + ([Term(self.arguments[Role.BIAS], bias, 1)] if bias else [])

    def finished(self, total: Value, terms: list[Term], read: Callable[[int, Size], Value], *at: Value) -> Value:
        """The stored result `at` a row and a column. `read(i, index)` gives an element of `terms[i]`."""
        values = [x.value(read(i, 0 if x.axis is None else at[x.axis])) for i, x in enumerate(terms)]
        bias = values.pop() if self.plan.matmul.bias else None
        return epilogue.finished(self.plan.matmul, total, values, bias)

    def from_partial_sums(self, sums: Value, scaled: bool = False) -> Value:
        """The result, from float32 sums [splits, M, N]. They are added in one order, so every run gives the same."""
        terms, splits = self.terms(), range(sums.type.shape[0] or 0)
        if scaled:  # then only the bias is left
            terms = terms[-1:] if self.plan.matmul.bias else []

        def element(*at: Value) -> Value:
            total = functools.reduce(operator.add, (tensors.extract(sums, split, *at) for split in splits))
            return self.finished(total, terms, lambda i, index: tensors.extract(terms[i].tensor, index), *at)

        return tensors.generate(self.sizes, operands.storage(self.plan.matmul.result), element)
