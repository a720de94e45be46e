"""Depthwise convolutions and max pooling, where each channel of the result comes from one of the image."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from scaledmm.core.target import Target
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, vector
from scaledmm.ir.values import Value, constant, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.access import store_up_to
from scaledmm.kernels.cpu.convolution.pixels import Geometry, Places
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.convolution import Convolution, MaxPooling

_CHANNELS, _PLACES = 8, 4096  # of one workgroup. Its channels share each vector's masks

Channelwise = Convolution | MaxPooling
Step = Callable[[Value, Size, Value], Value]  # of the result so far, a tap's number, and its pixels


def select_kernel(op: Channelwise, target: Target) -> Kernel:
    chosen = isa.best_for(target)
    return Kernel(f"{chosen.name} f32", functools.partial(_build, op, chosen))


def _build(op: Channelwise, chosen: isa.Isa, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    batch, channels, *lengths = tensors.sizes(given["input"])
    copies = op.filters // op.groups if isinstance(op, Convolution) else 1
    count, lanes = batch * channels * copies, 2 * chosen.lanes

    def body(count: Size, *rest: Size | Buffer) -> None:
        geometry = Geometry.of(op.windows, [each for each in rest if not isinstance(each, Buffer)])
        image, *weights, result = (each for each in rest if isinstance(each, Buffer))

        def vector_of(first: Value) -> None:
            places = Places(geometry, image, op.dtype, first, lanes)

            def channel(index: Value) -> None:
                if isinstance(op, Convolution):
                    found = _convolved(op, chosen, places, index, *weights)
                else:
                    found = _folded(places, index, -math.inf, _larger)
                store_up_to(result, index * geometry.places, first, codecs.encode(found, op.dtype), geometry.places)

            loop(workgroup(1) * _CHANNELS, ((workgroup(1) + 1) * _CHANNELS).min(count), 1, channel)

        loop(workgroup(0) * _PLACES, ((workgroup(0) + 1) * _PLACES).min(geometry.places), lanes, vector_of)

    grid = [ceil_div(Geometry.of(op.windows, lengths).places, _PLACES), ceil_div(count, _CHANNELS)]
    shape = [batch, channels * copies, *(each.outputs(n) for each, n in zip(op.windows, lengths, strict=True))]
    output = shape, given["input"].type.element
    return dispatch(f"{symbol}_channels", grid, [count, *lengths], list(given.values()), [output], body)


def _convolved(op: Convolution, chosen: isa.Isa, places: Places, index: Value, weight: Buffer, *bias: Buffer) -> Value:
    filter, taps = index % op.filters, math.prod(window.size for window in op.windows)

    def factor(buffer: Buffer, at: Value) -> Value:
        return vectors.splat(codecs.decode(buffer.item(at), op.dtype), places.lanes)

    def add(total: Value, tap: Size, pixels: Value) -> Value:
        return chosen.multiply_add(pixels, factor(weight, filter * taps + tap), total)

    total = _folded(places, index // (op.filters // op.groups), 0.0, add)
    return total + factor(bias[0], filter) if bias else total


def _larger(largest: Value, tap: Size, pixels: Value) -> Value:
    """As in eager, a NaN wins."""
    return select((pixels > largest) | pixels.ne(pixels), pixels, largest)


def _folded(places: Places, channel: Value, neutral: float, step: Step) -> Value:
    def part(index: Value, so_far: Value) -> list[Value]:
        first = index * math.prod(places.geometry.unrolled)
        return places.fold(channel, index, neutral, lambda tap, pixels, x: [step(x, first + tap, pixels)], [so_far])

    return loop(0, places.geometry.parts, 1, part, [constant(neutral, vector(places.lanes, F32))])[0]
