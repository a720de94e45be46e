"""The ops of sparse attention on a CPU. They read an entry as whole vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import scratch, workgroup
from scaledmm.ir.types import F32, vector
from scaledmm.ir.values import Value, as_value, constant, fma, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import best_for
from scaledmm.kernels.cpu.named_buffers import Buffers, dispatch_named, position_of, sequence_of
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.places import clamped
from scaledmm.kernels.portable.sparse import state_of, with_entries
from scaledmm.ops.sparse import IndexScores, Recall
from scaledmm.targets import Target

_ENTRIES = 256  # of one workgroup
_HEADS = 4  # whose sums run side by side


def recall_kernel(op: Recall, target: Target) -> Kernel:
    isa = best_for(target)
    lanes = math.gcd(op.width, isa.lanes)

    def body(_: Value, buffers: Buffers) -> None:
        first, group, token = workgroup(0) * _ENTRIES, workgroup(1) % op.groups, workgroup(1) // op.groups
        complete, row = (position_of(op, buffers, token) + 1) // op.stride, sequence_of(op, buffers, token) * op.slots

        def copy(choice: Value) -> None:
            at = (token * op.groups + group) * op.count + choice
            number = clamped(wanted := buffers["wanted"].item(at), op.context + 1)
            is_seen = (wanted >= 0) & (number < complete) & (number + op.window >= complete)
            entry = ((row + number % op.slots) * op.groups + group) * op.width

            def step(column: Value) -> None:
                x = codecs.decode(buffers["entries"].load(entry + column, lanes), op.cache_dtype)
                buffers["result"].store(at * op.width + column, select(is_seen, x, constant(0.0, x.type)))

            loop(0, op.width, lanes, step)

        loop(first, (first + _ENTRIES).min(op.count), 1, copy)

    def build(symbol: str, given: Mapping[str, Value]) -> list[Value]:
        inputs = {name: given[name] for name in ("wanted", "positions", "sequences")}
        entries, tokens = with_entries(op, given), tensors.dim(given["entry"], 0)
        grid, shape = [ceil_div(op.count, _ENTRIES), tokens * op.groups], [tokens, op.groups, op.count, op.width]
        inputs["entries"] = entries
        return [*dispatch_named(f"{symbol}_recall", grid, tokens, inputs, (shape, F32), body), entries]

    return Kernel(f"{isa.name} f32", build, state=state_of(op))


def scores_kernel(op: IndexScores, target: Target) -> Kernel:
    isa = best_for(target)
    lanes, together = math.gcd(op.width, isa.lanes), math.gcd(op.heads, _HEADS)

    def body(_: Value, buffers: Buffers) -> None:
        first, group, token = workgroup(0) * _ENTRIES, workgroup(1) % op.groups, workgroup(1) // op.groups
        end, place, entry = (first + _ENTRIES).min(op.entries), token * op.groups + group, scratch(op.width, F32)
        seen = ((position_of(op, buffers, token) + 1) // op.stride).max(first).min(end)

        def add_heads(head: Value, total: Value) -> list[Value]:
            heads = [place * op.heads + head + each for each in range(together)]

            def step(column: Value, *sums: Value) -> list[Value]:
                queries = (buffers["query"].load(each * op.width + column, lanes) for each in heads)
                return [fma(query, entry.load(column, lanes), sum) for query, sum in zip(queries, sums, strict=True)]

            sums = loop(0, op.width, lanes, step, [constant(0.0, vector(lanes, F32))] * together)
            for each, sum in zip(heads, sums, strict=True):
                total = total + buffers["weights"].item(each) * vectors.reduce("add", sum).max(0.0)
            return [total]

        def score(number: Value) -> None:
            start = (sequence_of(op, buffers, token) * op.slots + number) * op.width

            def decode(column: Value) -> None:
                entry.store(column, codecs.decode(buffers["entries"].load(start + column, lanes), op.cache_dtype))

            loop(0, op.width, lanes, decode)
            give(number, *loop(0, op.heads, together, add_heads, [as_value(0.0, F32)]))

        def give(number: Value, score: Value) -> None:
            buffers["result"].store(place * op.entries + number, score)

        loop(first, seen, 1, score)
        loop(seen, end, 1, lambda number: give(number, as_value(-math.inf, F32)))

    def build(symbol: str, given: Mapping[str, Value]) -> list[Value]:
        inputs = {name: given[name] for name in ("query", "weights", "positions", "sequences")}
        entries, tokens = with_entries(op, given), tensors.dim(given["entry"], 0)
        grid, shape = [ceil_div(op.entries, _ENTRIES), tokens * op.groups], [tokens, op.groups, op.entries]
        inputs["entries"] = entries
        return [*dispatch_named(f"{symbol}_score", grid, tokens, inputs, (shape, F32), body), entries]

    return Kernel(f"{isa.name} f32", build, state=state_of(op))
