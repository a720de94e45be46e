"""What the CPU kernels of the cached ops share: dispatches whose buffers go by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.places import clamped
from scaledmm.ops.cached import Cached

Buffers = Mapping[str, Buffer]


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
