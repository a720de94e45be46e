"""Which lane holds what in each 16-bit matrix instruction. Its 16 rows are B's, and its columns are rows of A.

The layouts are those of the PTX manual, "Matrix Fragments for mma.m16n8k16", and of AMD's Matrix Instruction
Calculator. Only which lanes share a row matters along K, as the order of a sum's terms is free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import vectors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import F16, F32, I16, I32, vector
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.targets.gpu import Gpu

WEIGHTS = 16  # rows of B in one instruction
Words = Sequence[Value]  # of two values each


@dataclass(frozen=True)
class Fragments:
    tokens: int  # rows of A in one instruction
    groups: int  # lanes that share a row, each with its own part of K
    words: int  # that a lane gives for each of its rows
    token: Callable[[Value], Value]  # a lane's row of A
    weights: Callable[[Value], list[Value]]  # its rows of B
    group: Callable[[Value], Value]
    sums: Callable[[Value], list[tuple[Value, Value]]]  # the rows of A and of B of each of its sums
    multiply: Callable[[DType, Sequence[Words], Words, Sequence[Value]], list[Value]]  # B, A and the sums so far


def _mma(dtype: DType, weights: Sequence[Words], tokens: Words, sums: Sequence[Value]) -> list[Value]:
    words = [*(word for pair in zip(*weights, strict=True) for word in pair), *tokens]
    if dtype == dtypes.F16:
        words = [vectors.reinterpret(vectors.splat(word, 1), F16) for word in words]
    name = "nvvm.mma.m16n8k16.row.col." + ("bf16" if dtype == dtypes.BF16 else "f32.f32")
    result = vectors.intrinsic(name, [*words, *sums], mlir.Type.parse("!llvm.struct<(f32, f32, f32, f32)>"))
    return [emit("llvm.extractvalue", [result], F32, position=mlir.DenseI64ArrayAttr.get([i])) for i in range(4)]


def _amd(
    names: dict[DType, str], flags: int
) -> Callable[[DType, Sequence[Words], Words, Sequence[Value]], list[Value]]:
    def multiply(dtype: DType, weights: Sequence[Words], tokens: Words, sums: Sequence[Value]) -> list[Value]:
        element = I16 if dtype == dtypes.BF16 else F16
        sides = [vectors.reinterpret(vectors.from_lanes(words), element) for words in (weights[0], tokens)]
        operands = [*sides, vectors.from_lanes(sums), *[as_value(0, I32)] * flags]
        result = vectors.intrinsic(f"amdgcn.{names[dtype]}", operands, vector(len(sums), F32))
        return [vectors.lane(result, i) for i in range(len(sums))]

    return multiply


def _by_sixteens(groups: int, sums: int, row: Callable[[Value, int], Value], family: str) -> Fragments:
    return Fragments(
        16,
        groups,
        8 // groups,
        token=lambda lane: lane % 16,
        weights=lambda lane: [lane % 16],
        group=lambda lane: lane // 16 % groups,
        sums=lambda lane: [(lane % 16, row(lane // 16, i)) for i in range(sums)],
        multiply=_INSTRUCTIONS[family],
    )


_INSTRUCTIONS = {
    "mfma": _amd({dtypes.BF16: "mfma.f32.16x16x16bf16.1k", dtypes.F16: "mfma.f32.16x16x16f16"}, flags=3),
    "wmma": _amd({dtypes.BF16: "wmma.f32.16x16x16.bf16", dtypes.F16: "wmma.f32.16x16x16.f16"}, flags=0),
}
_BY_PREFIX = {
    "sm_": Fragments(
        8,
        4,
        2,
        token=lambda lane: lane // 4,
        weights=lambda lane: [lane // 4, lane // 4 + 8],
        group=lambda lane: lane % 4,
        sums=lambda lane: [(lane % 4 * 2 + i % 2, lane // 4 + i // 2 * 8) for i in range(4)],
        multiply=_mma,
    ),
    "gfx9": _by_sixteens(4, 4, lambda part, i: part * 4 + i, "mfma"),
    "gfx11": _by_sixteens(1, 8, lambda part, i: part + 2 * i, "wmma"),
    "gfx12": _by_sixteens(2, 8, lambda part, i: part * 8 + i, "wmma"),
}


def of(gpu: Gpu) -> Fragments:
    return next(found for prefix, found in _BY_PREFIX.items() if gpu.arch.startswith(prefix))
