"""The CPU's KV cache.

For each sequence and head, it holds the values by slot, and the keys in blocks of slots, transposed: then a block's
scores are whole vectors, and need no sums across lanes.
"""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.layouts import round_up
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.ops.cached_attention import CachedAttention

SPAN = 256  # the positions of one step of the running softmax; a multiple of every block


@dataclass(frozen=True)
class Layout:
    op: CachedAttention
    isa: Isa

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def vectors(self) -> int:
        """That each of four rows can have in half of the registers."""
        return self.isa.registers // 8

    @property
    def block(self) -> int:
        return self.lanes * self.vectors

    @property
    def slots(self) -> int:
        """Whole spans, so that none wraps around."""
        return round_up(self.op.slots, SPAN)

    def slot(self, sequence: Value, head: Value, position: Value) -> Value:
        """Counted through the whole cache."""
        return (sequence * self.op.kv_heads + head) * self.slots + position % self.slots
