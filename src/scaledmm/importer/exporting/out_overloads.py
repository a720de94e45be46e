"""Scaled matmuls that are called with `out=`.

Tracing forgets that `out` can decide the result's type. And the older op's overload has no meta function, so that
tracing would run its CPU kernel, which lacks most recipes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from scaledmm.reference import eager

_SPELLINGS = {
    spelling: op
    for op in eager.OPS
    for spelling in (op.overloadpacket, op.overloadpacket.out, getattr(torch, op._opname))
}


def rewritten(module: GraphModule | None = None) -> contextlib.AbstractContextManager[object]:
    """In this block, such a call is the plain op and a copy into `out`. It costs nothing if `module` has none."""
    if module is not None:
        graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
        if not any("out" in node.kwargs for graph in graphs for node in graph.nodes):
            return contextlib.nullcontext()
    return _Rewriting()


class _Rewriting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (out := kwargs.get("out")) is None or func not in _SPELLINGS:
            return func(*args, **kwargs)
        op = _SPELLINGS[func]
        named = {"self" if name == "input" else name: value for name, value in kwargs.items()}
        result = op(*eager.arguments_for_out(op, args, named, out))
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
