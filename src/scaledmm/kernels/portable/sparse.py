"""The ops of sparse attention in whole-tensor operations, for any target."""

from __future__ import annotations

import math
from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.types import F32, I32, INDEX, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.places import clamped
from scaledmm.kernels.portable import slots
from scaledmm.ops.description import Argument
from scaledmm.ops.sparse import Entries, IndexScores, Recall


def state_of(op: Entries) -> dict[str, Argument]:
    return {"entries": Argument(op.cache_dtype, (op.rows * op.slots, *op.arguments["entry"].shape[1:]))}


def with_entries(op: Entries, given: Mapping[str, Value]) -> Value:
    """The cache, once it holds the entries of this call."""
    entry, storage = given["entry"], Type(op.cache_dtype.storage)
    # Made as the indices are, or IREE may find only one of them static in a function for one token, and refuse that.
    encoded = tensors.generate(
        tensors.sizes(entry), storage, lambda *at: codecs.encode(tensors.extract(entry, *at), op.cache_dtype)
    )
    return slots.stored(op, given, given["entries"], encoded, op.stride)


def recall_kernel(op: Recall) -> Kernel:
    def build(_: str, given: Mapping[str, Value]) -> list[Value]:
        entries = with_entries(op, given)

        def recalled(token: Value, group: Value, choice: Value, column: Value) -> Value:
            position, sequence = slots.place(op, given, token)
            wanted = tensors.extract(given["wanted"], token, group, choice)
            number, complete = clamped(wanted, op.context + 1), (position + 1) // op.stride
            is_seen = (wanted >= 0) & (number < complete) & (number + op.window >= complete)
            stored = tensors.extract(entries, sequence * op.slots + number % op.slots, group, column)
            return select(is_seen, codecs.decode(stored, op.cache_dtype), 0.0)

        return [tensors.generate([*tensors.sizes(given["wanted"]), op.width], F32, recalled), entries]

    return Kernel("portable", build, state=state_of(op))


def scores_kernel(op: IndexScores) -> Kernel:
    """It reads the cache only as far as the longest sequence."""

    def build(_: str, given: Mapping[str, Value]) -> list[Value]:
        entries, tokens = with_entries(op, given), tensors.dim(given["entry"], 0)
        last = tensors.generic(
            [(given["positions"], "t")],
            (tensors.full((), 0, I32), ""),
            lambda position, largest: largest.max(clamped(position, op.context).to(I32)),
        )
        count = tensors.extract(last).to(INDEX) // op.stride + 1

        def add(query: Value, total: Value) -> Value:
            token, _, _, number, column = map(tensors.loop_index, range(5))
            stored = tensors.extract(entries, slots.place(op, given, token)[1] * op.slots + number, column)
            return total + query * codecs.decode(stored, op.cache_dtype)

        def masked(token: Value, group: Value, number: Value) -> Value:
            complete = (slots.place(op, given, token)[0] + 1) // op.stride
            return select(number < complete, tensors.extract(sums, token, group, number.min(count - 1)), -math.inf)

        zeros = tensors.full([tokens, op.groups, op.heads, count], 0.0, F32)
        products = tensors.generic([(given["query"], "tghd")], (zeros, "tghs"), add)
        sums = tensors.generic(
            [(products, "tghs"), (given["weights"], "tgh")],
            (tensors.full([tokens, op.groups, count], 0.0, F32), "tgs"),
            lambda product, weight, total: total + weight * product.max(0.0),
        )
        return [tensors.generate([tokens, op.groups, op.entries], F32, masked), entries]

    return Kernel("portable", build, state=state_of(op))
