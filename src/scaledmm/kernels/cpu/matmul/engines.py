"""The three ways to sum products exactly: as bytes, as pairs of bfloat16, and as float32.

An engine multiplies 32-bit words. A word holds `depth` neighbours along K, and a vector holds one word of each of
a panel's columns. A's word is the same in every lane.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from scaledmm.formats import dtypes
from scaledmm.ir import vectors
from scaledmm.ir.types import F32, I8, I16, I32
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.ops.matmul import Matmul

_EXACT_IN_BFLOAT16 = (*dtypes.FP8, dtypes.E2M1, dtypes.BF16)


@dataclass(frozen=True)
class Floats:
    isa: Isa
    name: ClassVar[str] = "f32"
    depth: ClassVar[int] = 1

    def narrow(self, values: Value) -> Value:
        """Float32 values of A, as the engine's elements."""
        return values

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        return self.isa.multiply_add(a.bitcast(F32), b.bitcast(F32), sums)

    def total(self, sums: Value) -> Value:
        return sums


@dataclass(frozen=True)
class Pairs:
    isa: Isa
    name: ClassVar[str] = "bf16"
    depth: ClassVar[int] = 2

    def narrow(self, values: Value) -> Value:
        return (values.bitcast(I32) >> 16).to(I16)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        return self.isa.dot_pairs(sums, b, a)

    def total(self, sums: Value) -> Value:
        return sums


@dataclass(frozen=True)
class Bytes:
    """B is FP4, and A is FP4 or int8. Twice an FP4 value is a whole number in -12..12.

    Where B must be unsigned, it has 12 added. Where the instruction sums in 16 bits, a word is two sums, each of up to
    16 products. They may wrap on the way, but once that offset is cancelled they are within 16 * 12 * 128 < 2^15.
    """

    isa: Isa
    name: ClassVar[str] = "int8"
    depth: ClassVar[int] = 4

    @property
    def offset(self) -> int:
        assert self.isa.byte_dot is not None
        return 12 if self.isa.byte_dot.unsigned else 0

    def narrow(self, values: Value) -> Value:
        return values.to(I32, signed=True).to(I8)

    def start(self, elements: Value) -> Value:
        """The word that a block's sums start from: it cancels B's offset, given the block of A as it is stored."""
        assert self.isa.byte_dot is not None
        terms = elements.to(I16, signed=True)
        if not self.isa.byte_dot.widen:
            return vectors.reduce("add", terms).to(I32, signed=True) * -self.offset
        while vectors.lanes_of(terms) > self.depth:
            first, second = vectors.split(terms, vectors.lanes_of(terms) // 2)
            terms = first + second
        halves = (vectors.shuffle(terms, (0, 2)) + vectors.shuffle(terms, (1, 3))) * -self.offset
        return vectors.lane(vectors.reinterpret(halves, I32), 0)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        return self.isa.dot_bytes(sums, b, a)

    def total(self, sums: Value) -> Value:
        return self.isa.byte_sums(sums).to(F32, signed=True)


Engine = Floats | Pairs | Bytes


def engine_for(matmul: Matmul, isa: Isa) -> Engine:
    a, b = matmul.a, matmul.b
    whole_numbers = a.element in (dtypes.E2M1, dtypes.I8) and b.element == dtypes.E2M1
    if isa.byte_dot and whole_numbers and a.scale and a.scale.block_k in (16, 32):
        return Bytes(isa)
    if isa.pair_dot and a.element in _EXACT_IN_BFLOAT16 and b.element in _EXACT_IN_BFLOAT16:
        return Pairs(isa)
    return Floats(isa)
