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
Output = tuple[Sequence[Size], Type]
Outputs = Mapping[str, Output]


def dispatch_named(
    name: str,
    grid: Sequence[Size],
    tokens: Size,
    inputs: Mapping[str, Value],
    outputs: Outputs | Output,
    body: Callable[[Value, Buffers], None],
    in_place: Sequence[str] = (),
) -> list[Value]:
    """As `dispatch`, with a name for each input and output. A lone output is named "result"."""
    made = outputs if isinstance(outputs, Mapping) else {"result": outputs}

    def named(tokens: Value, *buffers: Buffer) -> None:
        body(tokens, dict(zip([*inputs, *made], buffers, strict=True)))

    written = [list(inputs).index(name) for name in in_place]
    return dispatch(name, grid, [tokens], list(inputs.values()), list(made.values()), named, written)


def position_of(op: Cached, buffers: Buffers, token: Value) -> Value:
    return clamped(buffers["positions"].item(token), op.context)


def sequence_of(op: Cached, buffers: Buffers, token: Value) -> Value:
    return clamped(buffers["sequences"].item(token), op.rows)
