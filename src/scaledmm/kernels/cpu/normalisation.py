"""Layer norms and softmaxes on a CPU. Each row makes all its passes while it is in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scaledmm.core.target import Target
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, Type, vector
from scaledmm.ir.values import Value, as_value, constant, emit, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.softmax import exp_of_nonpositive, larger, largest_lane
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.normalisation import Normalisation

_ROWS = 16  # of one workgroup
_GAIN = 32  # bits by which exponentials are raised, so that the least subnormal result comes from a normal one
_KEPT = 8192  # exponentials of a row that wait on the stack; the rest are computed twice


def kernel_for(normalisation: Normalisation, target: Target) -> Kernel:
    chosen = isa.best_for(target)
    return Kernel(f"{chosen.name} f32", functools.partial(_build, normalisation, chosen))


def _build(normalisation: Normalisation, chosen: isa.Isa, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    shape = tensors.sizes(given["input"])
    count = math.prod(shape[:-1])

    def body(count: Size, length: Size, source: Buffer, *rest: Buffer) -> None:
        affine = dict(zip(list(given)[1:], rest, strict=False))
        kept = scratch(_KEPT, F32) if normalisation.kind == "softmax" else None

        def normalise(index: Value) -> None:
            row = _Row(normalisation, chosen, length, source.window(index * length), rest[-1].window(index * length))
            row.softmax(kept) if kept else row.layer_norm(affine)

        loop(workgroup() * _ROWS, ((workgroup() + 1) * _ROWS).min(count), 1, normalise)

    output = shape, Type(normalisation.result.storage)
    return dispatch(
        f"{symbol}_rows", [ceil_div(count, _ROWS)], [count, shape[-1]], list(given.values()), [output], body
    )


@dataclass(frozen=True)
class _Step:
    """Some lanes of a row. At its ragged end, only the first `count` of them exist."""

    at: Value
    lanes: int
    count: Value | None

    def load(self, buffer: Buffer) -> Value:
        return (
            buffer.load(self.at, self.lanes)
            if self.count is None
            else buffer.load_first(self.at, self.lanes, self.count)
        )

    def store(self, buffer: Buffer, value: Value) -> None:
        buffer.store(self.at, value) if self.count is None else buffer.store_first(self.at, value, self.count)

    def padded(self, value: Value, padding: float) -> Value:
        return value if self.count is None else select(vectors.first_lanes(self.count, self.lanes), value, padding)


@dataclass(frozen=True)
class _Row:
    normalisation: Normalisation
    isa: isa.Isa
    length: Size
    source: Buffer
    result: Buffer

    @property
    def lanes(self) -> int:
        return 2 * self.isa.lanes

    def layer_norm(self, affine: Mapping[str, Buffer]) -> None:
        """The mean is taken of the distances to the first element, so that a large offset costs no precision."""
        first = vectors.splat(codecs.decode(self.source.item(0), self.normalisation.dtype), self.lanes)
        assert isinstance(self.length, int)
        mean = self._sum(lambda step: self._read(step) - first) / self.length + first
        variance = self._sum(lambda step: (distance := self._read(step) - mean) * distance) / self.length
        factor = 1.0 / emit("math.sqrt", [variance + self.normalisation.epsilon], variance.type)

        def write(step: _Step) -> None:
            value = (self._read(step) - mean) * factor
            for name, buffer in affine.items():
                term = codecs.decode(step.load(buffer), getattr(self.normalisation, name))
                value = value * term if name == "weight" else value + term
            self._write(step, value)

        self._each(write)

    def softmax(self, kept: Buffer) -> None:
        lowest = self._full(-math.inf)
        top = largest_lane(
            self._each(lambda step, top: [larger(step.padded(self._read(step), -math.inf), top)], lowest)[0]
        )
        split = as_value(self.length).min(_KEPT)

        def power(step: _Step) -> Value:
            return exp_of_nonpositive(self.isa, self._read(step) - top, _GAIN)

        def keep(step: _Step) -> Value:
            kept.store(step.at.min(_KEPT - self.lanes), value := power(step))
            return value

        factor = 1.0 / self._sum(keep)
        reused = select(split < self.length, _KEPT - self.lanes, split // self.lanes * self.lanes)
        self._each(lambda step: self._write(step, kept.load(step.at, self.lanes) * factor), stop=reused)
        self._each(lambda step: self._write(step, power(step) * factor), start=reused)

    def _each(
        self, body: Callable[..., list[Value] | None], *carried: Value, start: Size = 0, stop: Value | None = None
    ) -> list[Value]:
        """`start` and `stop` are whole steps. Without a `stop`, the row's ragged end is included."""
        whole = self.length // self.lanes * self.lanes
        found = loop(
            start,
            whole if stop is None else stop,
            self.lanes,
            lambda at, *rest: body(_Step(at, self.lanes, None), *rest),
            carried,
        )
        if stop is not None or (isinstance(self.length, int) and whole == self.length):
            return found
        return loop(
            whole,
            self.length,
            self.lanes,
            lambda at, *rest: body(_Step(at, self.lanes, self.length - at), *rest),
            found,
        )

    def _sum(self, term: Callable[[_Step], Value]) -> Value:
        """In every lane."""
        (sums,) = self._each(lambda step, total: [total + step.padded(term(step), 0.0)], self._full(0.0))
        for step in reversed(range(self.lanes.bit_length() - 1)):
            sums += vectors.shuffle(sums, (lane ^ 1 << step for lane in range(self.lanes)))
        return sums

    def _full(self, number: float) -> Value:
        return constant(number, vector(self.lanes, F32))

    def _read(self, step: _Step) -> Value:
        return codecs.decode(step.load(self.source), self.normalisation.dtype)

    def _write(self, step: _Step, value: Value) -> None:
        step.store(self.result, codecs.encode(value, self.normalisation.result))
