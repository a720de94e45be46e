"""torchao's swizzle ties a dynamic batch to one side of 128 rows. With the swizzle gone, so is the need."""

from __future__ import annotations

import ast
import operator
import random
from collections.abc import Collection

from scaledmm.core import expressions
from scaledmm.core.signature import Range, Size
from scaledmm.importer.graphs import shapes_at
from scaledmm.importer.graphs.trace import Trace

_TILE_ROWS = 128
_FAR = 1 << 20  # more rows than any table that a model indexes by its batch
_TRIALS = 4


def lift_row_guards(trace: Trace, swizzled_rows: Collection[Size]) -> None:
    """Changes nothing while a swizzle is left, or if some other op was traced for at most 128 rows."""
    signature = trace.signature
    if any(node.target is operator.floordiv and node.args[1] == _TILE_ROWS for node in trace.graph.nodes):
        return
    guards = [guard for guard in signature.guards if any(_counts_tiles(guard, rows) for rows in swizzled_rows)]
    symbols = {symbol for guard in guards for symbol in expressions.symbols(guard)}
    capped = [s for s in symbols if any(_fills_a_tile(rows, s, signature.ranges.get(s)) for rows in swizzled_rows)]
    if capped and not _holds_for_many_rows(trace, capped):
        return
    for symbol in capped:
        signature = signature.with_range(symbol, signature.ranges[symbol].lower)
    trace.signature = signature.without_guards(guards)


def _counts_tiles(guard: str, rows: Size) -> bool:
    """Whether the guard has `(rows + 127) // 128` in it. Export may have simplified that, so values are compared."""
    symbols, draws = sorted(expressions.symbols(rows)), random.Random(0)
    trials = [{symbol: draws.randrange(_TILE_ROWS, _FAR) for symbol in symbols} for _ in range(_TRIALS)]
    wanted = [(expressions.evaluate(rows, trial) + _TILE_ROWS - 1) // _TILE_ROWS for trial in trials]
    nodes = [node for node in ast.walk(ast.parse(guard)) if isinstance(node, ast.BinOp)]
    quotients = [ast.unparse(node) for node in nodes if isinstance(node.op, ast.FloorDiv)]
    return any(
        sorted(expressions.symbols(quotient)) == symbols
        and [expressions.evaluate(quotient, trial) for trial in trials] == wanted
        for quotient in quotients
    )


def _fills_a_tile(rows: Size, symbol: str, sizes: Range | None) -> bool:
    """Whether the symbol's range ends where the rows would need a second tile."""
    if sizes is None or sizes.upper is None or expressions.symbols(rows) != {symbol}:
        return False
    last, past = (expressions.evaluate(rows, {symbol: size}) for size in (sizes.upper, sizes.upper + 1))
    return last <= _TILE_ROWS < past


def _holds_for_many_rows(trace: Trace, symbols: Collection[str]) -> bool:
    """Tracing records no guard that the range implies, as for `table[:rows]`. So work out the shapes once more."""
    sizes = trace.signature.example_sizes() | dict.fromkeys(symbols, _FAR)
    nodes = [node for node in trace.graph.nodes if shapes_at.symbols_of(node).intersection(symbols)]
    return all(shapes_at.keeps_its_shape(node, sizes) for node in nodes)
