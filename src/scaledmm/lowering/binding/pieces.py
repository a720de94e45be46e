"""A K that only a call knows. Kernels are made for one K, so the sum is taken a piece of that length at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scaledmm.formats.operands import Operand
from scaledmm.ir import tensors
from scaledmm.ir.control import loop
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import epilogue
from scaledmm.ops.matmul import SIDES, Matmul, Role

Arguments = Mapping[Role, Value]


def product(
    matmul: Matmul, arguments: Arguments, start: Size, k: Size, kernel: Callable[[Arguments], list[Value]]
) -> Value:
    """The result for the `k` values from `start` on, given the scales of just those. `kernel` computes a piece."""
    piece, shape = matmul.piece, [tensors.dim(arguments[role], 0) for role in (Role.A, Role.B)]

    def add_piece(at: Value, total: Value) -> list[Value]:
        given = dict(arguments)
        for operand, (elements, scales, _) in zip((matmul.a, matmul.b), SIDES, strict=True):
            cut = _Cut(operand, tensors.dim(arguments[elements], 0), k, at, piece.k)
            given[elements] = cut.elements(arguments[elements], start)
            if operand.scale and operand.scale.block_k:
                given[scales] = cut.scales(arguments[scales])
        (part,) = kernel({role: given[role] for role in piece.arguments})
        return [
            tensors.elementwise([tensors.known_as(total, shape), tensors.known_as(part, shape)], F32, Value.__add__)
        ]

    (total,) = loop(0, k, piece.k, add_piece, [tensors.full(shape, 0, F32)])
    return epilogue.finished_tensor(matmul, shape, tensors.known_as(total, shape), arguments.get(Role.BIAS))


@dataclass(frozen=True)
class _Cut:
    """The piece of one operand that begins `at` values along its K. Past the end of K it holds zeros."""

    operand: Operand
    rows: Size
    k: Size
    at: Value
    length: int

    def elements(self, whole: Value, start: Size) -> Value:
        first, left, length = map(self.operand.element.stored_size, (self.at + start, self.k - self.at, self.length))

        def element(row: Value, column: Value) -> Value:
            return select(column < left, tensors.extract(whole, row, first + column.min(left - 1)), 0)

        return tensors.generate([self.rows, length], whole.type.element, element)

    def scales(self, stored: Value) -> Value:
        """Flat, in the plain layout, with a row for each of the operand's."""
        scale = self.operand.scale
        assert scale is not None and scale.block_k is not None
        first, count = self.at // scale.block_k, self.length // scale.block_k
        blocks = as_value(scale.grid(1, self.k)[1])

        def entry(row: Value, block: Value) -> Value:
            offset = scale.offset(row, (first + block).min(blocks - 1), self.rows, self.k)
            return select(first + block < blocks, tensors.extract(stored, offset), 0)

        return tensors.reshape(tensors.generate([self.rows, count], stored.type.element, entry), [self.rows * count])
