"""torchao's swizzle ties a dynamic batch to one side of 128 rows. With the swizzle gone, so is the need."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from scaledmm.core import expressions
from scaledmm.importer.trace import Trace

_TILE_ROWS = 128
_TILE_COUNT = re.compile(r"\(127 \+ [^()]+\) // 128")
_FAR = 1 << 20  # more rows than any table that a model indexes by its batch


def lift_row_guards(trace: Trace) -> None:
    """Changes nothing while a swizzle is left, or if some other op was traced for at most 128 rows."""
    signature = trace.signature
    if any(node.target is operator.floordiv and node.args[1] == _TILE_ROWS for node in trace.graph.nodes):
        return
    guards = [guard for guard in signature.guards if _TILE_COUNT.search(guard)]
    symbols = {symbol for guard in guards for symbol in expressions.symbols(guard)}
    capped = [symbol for symbol, sizes in signature.ranges.items() if symbol in symbols and sizes.upper == _TILE_ROWS]
    if capped and not _holds_for_many_rows(trace.graph, capped):
        return
    for symbol in capped:
        signature = signature.with_range(symbol, signature.ranges[symbol].lower)
    trace.signature = signature.without_guards(guards)


def _holds_for_many_rows(graph: Graph, symbols: Collection[str]) -> bool:
    """Tracing records no guard that the range implies, as for `table[:rows]`. So work out the shapes once more."""

    def size(traced: int | torch.SymInt) -> int:
        if isinstance(traced, int):
            return traced
        assert traced.node.shape_env is not None
        expression, known = traced.node.expr, traced.node.shape_env.backed_var_to_val
        return int(expression.xreplace({s: _FAR if s.name in symbols else known[s] for s in expression.free_symbols}))

    values: dict[Node, Any] = {}
    try:
        with FakeTensorMode():
            for node in graph.nodes:
                traced = node.meta.get("val")
                shape = [size(item) for item in traced.shape] if isinstance(traced, torch.Tensor) else None
                if callable(node.target):
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
                else:
                    values[node] = traced if shape is None else torch.empty(shape, dtype=traced.dtype)
                if shape is not None and list(values[node].shape) != shape:
                    return False
    except (RuntimeError, IndexError, KeyError, AssertionError):
        return False
    return True
