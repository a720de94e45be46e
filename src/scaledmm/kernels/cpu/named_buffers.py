"""What the CPU kernels of the cached ops share: dispatches whose buffers go by name, and the shape of the registers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.places import clamped
from scaledmm.ops.cached import Cached
from scaledmm.targets import Target

Buffers = Mapping[str, Buffer]
# By CPU feature: the lanes of a vector, and how many vectors each of four rows can have in registers.
_REGISTERS = {"avx512f": (16, 4), "avx2": (8, 2), "neon": (4, 4), "sse2": (4, 2)}


def registers_of(target: Target) -> tuple[str, int, int]:
    feature = next((feature for feature in _REGISTERS if feature in target.features), "sse2")
    return feature, *_REGISTERS[feature]


def dispatch_named(
    name: str,
    grid: Sequence[Size],
    tokens: Size,
    inputs: Mapping[str, Value],
    result: tuple[Sequence[Size], Type],
    body: Callable[[Value, Buffers], None],
    in_place: Sequence[str] = (),
) -> list[Value]:
    """As `dispatch`, with one output, whose buffer is named "result"."""

    def named(tokens: Value, *buffers: Buffer) -> None:
        body(tokens, dict(zip([*inputs, "result"], buffers, strict=True)))

    written = [list(inputs).index(name) for name in in_place]
    return dispatch(name, grid, [tokens], list(inputs.values()), [result], named, written)


def position_of(op: Cached, buffers: Buffers, token: Value) -> Value:
    return clamped(buffers["positions"].item(token), op.context)


def sequence_of(op: Cached, buffers: Buffers, token: Value) -> Value:
    return clamped(buffers["sequences"].item(token), op.rows)
