"""Keys and values as an engine's words, in the panels that tiles read.

Keys:    [matrix][panel of keys][word of a head][key]
Values:  [matrix][panel of a head][word of keys][column]
"""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.access import load_padded
from scaledmm.kernels.cpu.attention.stacks import Stack
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs


@dataclass(frozen=True)
class Panels:
    engine: Floats | Pairs
    dtype: DType
    head_dim: int
    value_dim: int

    @property
    def lanes(self) -> int:
        return self.engine.isa.lanes

    @property
    def panel(self) -> int:
        return 2 * self.lanes

    @property
    def head_words(self) -> int:
        return ceil_div(self.head_dim, self.engine.depth)

    @property
    def padded_words(self) -> int:
        return round_up(self.head_words, self.lanes)

    @property
    def value_columns(self) -> int:
        return round_up(self.value_dim, self.panel)

    def keys_at(self, matrix: Size, key: Size, keys: Size) -> Size:
        """Of the panel that starts at this key."""
        return (matrix * round_up(keys, self.panel) + key) * self.padded_words

    def values_at(self, matrix: Size, column: Size, key: Size, keys: Size) -> Size:
        words = round_up(keys, self.panel) // self.engine.depth
        return (matrix * self.value_columns + column) * words + key // self.engine.depth * self.panel

    def head(self, source: Buffer, row: Value, word: Value) -> Value:
        """One register of the words of a query or a key, with zeros past its end."""
        depth = self.engine.depth
        stored = load_padded(source, row, word * depth, self.lanes * depth, self.head_dim)
        return vectors.reinterpret(stored if depth > 1 else codecs.decode(stored, self.dtype), I32)

    def pack_keys(self, stack: Stack, source: Buffer, packed: Buffer) -> None:
        """A workgroup transposes one panel. Keys past the last repeat it, and are masked later."""
        matrix, first = workgroup(1), workgroup(0) * self.panel

        def transpose(key: Value, word: Value) -> None:
            rows = (stack.row_at(matrix, (first + key + index).min(stack.rows - 1)) for index in range(self.lanes))
            start = self.keys_at(matrix, first, stack.rows) + word * self.panel + key
            for index, words in enumerate(vectors.transpose([self.head(source, row, word) for row in rows])):
                packed.store(start + index * self.panel, words)

        loop(first, first + self.panel, 1, lambda key: stack.prefetch(source, matrix + 1, key))
        loop(0, self.panel, self.lanes, lambda key: loop(0, self.head_words, self.lanes, lambda at: transpose(key, at)))

    def pack_values(self, stack: Stack, source: Buffer, packed: Buffer) -> None:
        matrix, first = workgroup(1), workgroup(0) * self.panel

        def read(key: Value, column: Value) -> Value:
            row = stack.row_at(matrix, key.min(stack.rows - 1))
            return select(key < stack.rows, load_padded(source, row, column, self.panel, self.value_dim), 0)

        def copy(key: Value, column: Value) -> None:
            if self.engine.depth == 1:
                words = codecs.decode(read(key, column), self.dtype)
            else:
                words = vectors.interleave(read(key, column), read(key + 1, column))
            packed.store(self.values_at(matrix, column, key, stack.rows), vectors.reinterpret(words, I32))

        def copy_row(key: Value) -> None:
            loop(0, self.value_dim, self.panel, lambda column: copy(key, column))

        loop(first, first + self.panel, 1, lambda key: stack.prefetch(source, matrix + 1, key))
        loop(first, first + self.panel, self.engine.depth, copy_row)
