"""A convolution on a CPU, as one matmul of its filters by an image that is neither padded nor unfolded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from scaledmm.core.target import Target
from scaledmm.ir import tensors, vectors
from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.convolution import channelwise
from scaledmm.kernels.cpu.convolution.pixels import Geometry, Places
from scaledmm.kernels.cpu.gemm import Gemm, Put, encode, engine_for, left_operand
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.convolution import Convolution

_MOST_COPIES = 4  # filters of a group of one channel, for which its pixels are read again rather than staged


def select(convolution: Convolution, target: Target) -> Kernel:
    if convolution.channels == convolution.groups and convolution.filters <= _MOST_COPIES * convolution.groups:
        return channelwise.select_kernel(convolution, target)
    engine = engine_for(isa.best_for(target), convolution.dtype, _k(convolution))
    return Kernel(f"{engine.isa.name} {engine.name}", functools.partial(_build, convolution, engine))


def _k(convolution: Convolution) -> int:
    return convolution.channels // convolution.groups * math.prod(window.size for window in convolution.windows)


def _build(convolution: Convolution, engine: Floats | Pairs, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    (batch, _, *lengths), windows, dtype = tensors.sizes(given["input"]), convolution.windows, convolution.dtype
    k = _k(convolution)

    def gemm_of(geometry: Geometry) -> Gemm:
        """Of one group of one image."""
        return Gemm(engine, convolution.filters // convolution.groups, geometry.places, k, math.prod(geometry.unrolled))

    def body(height: Size, width: Size, image: Buffer, weight: Buffer, *rest: Buffer) -> None:
        gemm = gemm_of(geometry := Geometry.of(windows, [height, width]))
        (*bias, result), group = rest, gemm.item() % convolution.groups
        first_channel = gemm.item() * (convolution.channels // convolution.groups)

        def read(first: Value) -> Callable[[Value, Put], None]:
            places = Places(geometry, image, dtype, first, gemm.panel)

            def fill(index: Value, put: Put) -> None:
                channel = index // geometry.parts + first_channel
                places.prefetch_next(channel, index % geometry.parts)
                places.fold(channel, index % geometry.parts, 0.0, put)

            return fill

        def finish(filter: Value, sums: Value) -> Value:
            if bias:
                sums += vectors.splat(codecs.decode(bias[0].item(group * gemm.m + filter), dtype), gemm.panel)
            return encode(engine, sums, dtype)

        gemm.run(weight, group, read, finish, result)

    inputs = {**given, "weight": left_operand(engine, given["weight"], dtype, k)}
    shape = [batch, convolution.filters, *(each.outputs(n) for each, n in zip(windows, lengths, strict=True))]
    grid = gemm_of(Geometry.of(windows, lengths)).grid(batch * convolution.groups)
    output = shape, given["input"].type.element
    return dispatch(f"{symbol}_multiply", grid, [1, *lengths][-2:], list(inputs.values()), [output], body)
