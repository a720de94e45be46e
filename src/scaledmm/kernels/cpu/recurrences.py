"""The causal convolution and the delta rule on a CPU. A workgroup takes some columns through all the tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping

from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import workgroup
from scaledmm.ir.types import F32, vector
from scaledmm.ir.values import Value, constant, fma, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import best_for
from scaledmm.kernels.cpu.named_buffers import Buffers, dispatch_named, position_of, sequence_of
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.description import Argument
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule
from scaledmm.targets import Target

_CHANNELS = 512  # the most in one workgroup of a convolution
_VECTORS = 8  # the most columns of a matrix in one workgroup of the delta rule


def convolution_kernel(op: CausalConvolution, target: Target) -> Kernel:
    isa = best_for(target)
    lanes, width = math.gcd(op.channels, isa.lanes), math.gcd(op.channels, _CHANNELS)

    def convolve(buffers: Buffers, token: Value) -> None:
        position, first_slot = position_of(op, buffers, token), sequence_of(op, buffers, token) * op.slots
        slots = [first_slot + (position.max(age) - age) % op.slots for age in range(op.window)]

        def step(channel: Value) -> None:
            at, total = token * op.channels + channel, constant(0.0, vector(lanes, F32))
            buffers["history"].store(slots[0] * op.channels + channel, buffers["x"].load(at, lanes))
            for age in reversed(range(op.window)):
                x = codecs.decode(buffers["history"].load(slots[age] * op.channels + channel, lanes), op.dtype)
                weight = buffers["weight"].load(channel + (op.window - 1 - age) * op.channels, lanes)
                total = select(position >= age, fma(x, codecs.decode(weight, op.dtype), total), total)
            buffers["result"].store(at, codecs.encode(total, op.dtype))

        loop(workgroup() * width, (workgroup() + 1) * width, lanes, step)

    def body(tokens: Value, buffers: Buffers) -> None:
        loop(0, tokens, 1, lambda token: convolve(buffers, token))

    def build(symbol: str, given: Mapping[str, Value]) -> list[Value]:
        shape, grid = tensors.sizes(given["x"]), [op.channels // width]
        result = shape, given["x"].type.element
        return dispatch_named(f"{symbol}_convolve", grid, shape[0], given, result, body, in_place=["history"])

    return Kernel(f"{isa.name} f32", build, state={"history": Argument(op.dtype, (op.rows * op.slots * op.channels,))})


def delta_rule_kernel(op: DeltaRule, target: Target) -> Kernel:
    isa = best_for(target)
    lanes, width = math.gcd(op.value_dim, isa.lanes), math.gcd(op.value_dim, isa.lanes * _VECTORS)
    columns = range(0, width, lanes)

    def update(buffers: Buffers, token: Value) -> None:
        matrices, head, part = buffers["matrices"], workgroup(1), workgroup(0)
        # A workgroup's columns of a matrix lie together.
        matrix = ((sequence_of(op, buffers, token) * op.heads + head) * op.value_dim + part * width) * op.head_dim
        key_at, at = (token * op.key_heads + head // op.group) * op.head_dim, token * op.heads + head
        decay, beta = (vectors.splat(buffers[name].item(at), lanes) for name in ("decay", "beta"))
        places, zero = [at * op.value_dim + part * width + column for column in columns], constant(0.0, decay.type)

        def element(name: str, row: Value) -> Value:
            return vectors.splat(buffers[name].item(key_at + row), lanes)

        def clear() -> None:
            loop(matrix, matrix + op.head_dim * width, lanes, lambda cell: matrices.store(cell, zero))

        def recall(row: Value, *totals: Value) -> list[Value]:
            loaded = [matrices.load(matrix + row * width + column, lanes) for column in columns]
            return [fma(element("key", row), old, total) for old, total in zip(loaded, totals, strict=True)]

        def learn(row: Value, *totals: Value) -> list[Value]:
            results = []
            for column, delta, total in zip(columns, deltas, totals, strict=True):
                cell = matrix + row * width + column
                new = fma(element("key", row), delta, matrices.load(cell, lanes) * decay)
                matrices.store(cell, new)
                results.append(fma(element("query", row), new, total))
            return results

        when(position_of(op, buffers, token).eq(0), clear)
        errors = [buffers["value"].load(place, lanes) for place in places]
        if op.corrects:
            recalled = loop(0, op.head_dim, 1, recall, [zero] * len(columns))
            errors = [value - each * decay for value, each in zip(errors, recalled, strict=True)]
        deltas = [beta * error for error in errors]
        for place, result in zip(places, loop(0, op.head_dim, 1, learn, [zero] * len(columns)), strict=True):
            buffers["result"].store(place, result)

    def body(tokens: Value, buffers: Buffers) -> None:
        loop(0, tokens, 1, lambda token: update(buffers, token))

    def build(symbol: str, given: Mapping[str, Value]) -> list[Value]:
        shape, grid = tensors.sizes(given["value"]), [op.value_dim // width, op.heads]
        return dispatch_named(f"{symbol}_update", grid, shape[0], given, (shape, F32), body, in_place=["matrices"])

    return Kernel(f"{isa.name} f32", build, state=op.state)
