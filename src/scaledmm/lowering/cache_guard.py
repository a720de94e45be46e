"""Refuses a call of a language model that would read what its cache does not hold, before anything is written."""

from __future__ import annotations

from collections import defaultdict

from scaledmm.formats.layouts import round_up
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.globals import Global
from scaledmm.ir.program import Program, before
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import I32, I64, tensor
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.places import clamped
from scaledmm.ops import registry
from scaledmm.ops.cached import MOST_TOKENS, PLACES


def guard_cache(program: Program) -> None:
    """For each sequence, the module keeps the first and the last position from which it can continue.

    Caches that are always given the same tokens, as those of a model's layers are, have one such record.
    """
    by_cache: dict[str, list[mlir.Operation]] = defaultdict(list)
    for use in program.operations(*(op.ir_name for op in registry.CACHED)):
        by_cache[dialect.caches_of(use)[0]].append(use)
    in_step: dict[object, list[mlir.Operation]] = defaultdict(list)
    for uses in by_cache.values():
        description = dialect.description_of(uses[0])
        in_step[description.rows, description.context, *map(_places, uses)] += uses
    for number, uses in enumerate(in_step.values()):
        descriptions = [dialect.description_of(use) for use in uses]
        rows, context, rewind = descriptions[0].rows, descriptions[0].context, min(x.rewind for x in descriptions)
        for places in dict.fromkeys(map(_places, uses)):
            first = next(use for use in uses if _places(use) == places)
            with before(first):
                positions, sequences = (to_builtin(Value(each)) for each in places)
                type = tensor((round_up(rows, 4),), I64)  # whole vectors
                spans = Global(f"scaledmm_spans_{number}", type, zeroed=True)
                earlier, op = spans.load(), dialect.description_of(first)
                if not op.stores:
                    _check_held(positions, sequences, earlier, rows)
                    continue
                if op.reads:
                    message = f"a call takes at most {MOST_TOKENS} tokens"
                    control.require(as_value(tensors.dim(positions, 0)) <= MOST_TOKENS, message)
                _check(positions, sequences, earlier, rows, context)
                spans.store(_advanced(positions, sequences, earlier, rewind))


def _places(use: mlir.Operation) -> tuple[mlir.Value, ...]:
    arguments = dialect.arguments_of(use)
    return tuple(arguments[name].raw for name in PLACES)


def _joined(first: Value, last: Value) -> Value:
    return first << 32 | last


def _ends(span: Value) -> tuple[Value, Value]:
    return span >> 32, span & 0xFFFFFFFF


def _check(positions: Value, sequences: Value, spans: Value, rows: int, context: int) -> None:
    messages = [
        "a sequence must continue from position 0, or from a position whose earlier tokens the cache holds",
        "the sequences must ascend, and the positions of each must be consecutive",
        f"the tokens do not fit in the context of {context}",
        f"a sequence must be from 0 to {rows - 1}",
    ]

    def note(position: Value, sequence: Value, worst: Value) -> Value:
        token = tensors.loop_index(0)
        last_position, last_sequence = (tensors.extract(x, token.max(1) - 1) for x in (positions, sequences))
        first, last = _ends(tensors.extract(spans, clamped(sequence, rows)))
        starts = token.eq(0) | (sequence > last_sequence)
        faults = [
            starts & position.ne(0) & ((position < first) | (position > last)),
            ~starts & (sequence.ne(last_sequence) | position.ne(last_position + 1)),
            position >= context,
            (sequence < 0) | (sequence >= rows),
        ]
        for number, fault in enumerate(faults, 1):
            worst = worst.max(select(fault, as_value(number, I32), 0))
        return worst

    worst = tensors.extract(tensors.generic([(positions, "t"), (sequences, "t")], (tensors.full((), 0, I32), ""), note))
    for number, message in enumerate(messages, 1):
        control.require(worst.ne(number), message)


def _check_held(positions: Value, sequences: Value, spans: Value, rows: int) -> None:
    def note(position: Value, sequence: Value, faults: Value) -> Value:
        _, end = _ends(tensors.extract(spans, clamped(sequence, rows)))
        return faults | ((position < 0) | (position >= end) | (sequence < 0) | (sequence >= rows)).to(I32)

    faults = tensors.generic([(positions, "t"), (sequences, "t")], (tensors.full((), 0, I32), ""), note)
    control.require(tensors.extract(faults).eq(0), "a token may read only a source that was encoded for its sequence")


def _advanced(positions: Value, sequences: Value, spans: Value, rewind: int) -> Value:
    """IREE reuses a command buffer only if the spans stay where they are, and a scatter is what it does in place."""

    def tokens_of(row: Value) -> Value:
        def step(token: Value, start: Value, end: Value) -> list[Value]:
            position, own = tensors.extract(positions, token), tensors.extract(sequences, token).eq(row.to(I64))
            return [select(own & end.eq(0), position, start), select(own, position + 1, end)]

        return _joined(*control.loop(0, tensors.dim(positions, 0), 1, step, [as_value(0, I64)] * 2))

    def advance(tokens: Value, span: Value) -> Value:
        (start, end), (first, _) = _ends(tokens), _ends(span)
        return select(end.eq(0), span, _joined(select(start.eq(0), 0, first).max(end - rewind), end))

    rows = tensors.dim(spans, 0)
    indices = tensors.generate([rows, 1], I32, lambda row, _: row.to(I32))
    return tensors.scatter(spans, indices, tensors.generate([rows], I64, tokens_of), advance)
