"""An operand's values as float32, and their largest magnitudes, from which a quantiser takes its scales."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.rules import Method, rule_of
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, vector
from scaledmm.ir.values import Value, constant
from scaledmm.kernels.cpu.access import load_padded, widen
from scaledmm.kernels.cpu.matmul.plan import CpuPlan
from scaledmm.kernels.quantise import rules
from scaledmm.ops.matmul import Role


@dataclass(frozen=True)
class Reader:
    plan: CpuPlan
    role: Role  # A or B

    def values(self, operand: Buffer, row: Value, at: Value) -> Value:
        """One grain of a row."""
        dtype = self.plan.matmul.arguments[self.role].dtype
        length, at, count = map(dtype.stored_size, (self.plan.matmul.k, at, self.plan.grain))
        return widen(load_padded(operand, row * length, at, count, length), dtype)

    def largest(self, operand: Buffer, row: Value, start: Size, stop: Size) -> Value:
        return vectors.reduce("maxsi", self.largest_by_lane(operand, row, start, stop))

    def largest_by_lane(self, operand: Buffer, row: Value, start: Size, stop: Size) -> Value:
        def step(at: Value, largest: Value) -> list[Value]:
            return [largest.max(rules.magnitude(self.values(operand, row, at)))]

        return loop(start, stop, self.plan.grain, step, [constant(0, vector(self.plan.grain, I32))])[0]

    def largest_under_scale(self, operand: Buffer, of_all: Buffer | None, row: Value, start: Size, stop: Size) -> Value:
        """What the quantiser takes for this part of a row. `of_all` is there if it `needs_largest_of_all`."""
        if (scale := self.plan.matmul.operand(self.role).scale) and scale.block_rows:
            return self.largest(operand, row, start, stop)
        return of_all.item(0) if of_all else constant(0, I32)

    def largest_of_rows(self, operand: Buffer, rows: Size) -> Value:
        def step(row: Value, largest: Value) -> list[Value]:
            return [largest.max(self.largest(operand, row, 0, self.plan.k))]

        return loop(0, rows, 1, step, [constant(0, I32)])[0]

    @property
    def needs_largest_of_all(self) -> bool:
        operand = self.plan.matmul.operand(self.role)
        quantiser, scale = operand.quantiser, operand.scale
        return bool(quantiser and scale and not scale.block_rows and rule_of(quantiser).method != Method.STATIC)

    def largest_of_all(self, symbol: str, operand: Value, rows: Size) -> Value:
        def body(rows: Size, operand: Buffer, result: Buffer) -> None:
            result.store(0, self.largest_of_rows(operand, rows))

        return dispatch(symbol, [1], [rows], [operand], [([1], I32)], body)[0]
