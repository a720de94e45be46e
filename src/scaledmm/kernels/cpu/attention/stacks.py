"""Where the rows of a stack of matrices lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.cpu.matmul.plan import LINE


@dataclass(frozen=True)
class Stack:
    """A tensor [..., heads, rows, columns], which may be stored with its rows before its heads."""

    sizes: Sequence[Size]
    tokens_first: bool = False

    @property
    def rows(self) -> Size:
        return self.sizes[-2]

    @property
    def columns(self) -> Size:
        return self.sizes[-1]

    @property
    def count(self) -> Size:
        return math.prod(self.sizes[:-2])

    def row_at(self, matrix: Value, row: Value) -> Value:
        if not self.tokens_first:
            return (matrix * self.rows + row) * self.columns
        heads = self.sizes[-3]
        return ((matrix // heads * self.rows + row) * heads + matrix % heads) * self.columns

    def prefetch(self, buffer: Buffer, matrix: Value, row: Value) -> None:
        """With its rows before its heads, a matrix lies in short pieces, which a core does not foresee."""
        if self.tokens_first:
            start, line = self.row_at(matrix, row), 8 * LINE // buffer.element.bits
            loop(0, self.columns, line, lambda at: buffer.prefetch(start + at, level=2))

    def matrix_for(self, matrix: Value, whole: Stack) -> Value:
        """The one that serves a matrix of `whole`. Along an axis that is shorter here, neighbours share one."""
        found, stride = as_value(0), as_value(1)
        for own, size in zip(reversed(self.sizes[:-2]), reversed(whole.sizes[:-2]), strict=False):
            found += matrix % size // (as_value(size) // own) * stride
            matrix, stride = matrix // size, stride * own
        return found
