"""Attention on a CPU, in memory that grows with the number of tokens and not with its square."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from scaledmm.core.target import Target
from scaledmm.formats.dtypes import BF16, BOOL
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I8, I32
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.attention.packing import Panels
from scaledmm.kernels.cpu.attention.queries import Queries, queries_at_once
from scaledmm.kernels.cpu.attention.stacks import Stack
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs
from scaledmm.kernels.kernel import Kernel, NoKernel
from scaledmm.ops.attention import Attention


def select(attention: Attention, target: Target) -> Kernel | NoKernel:
    chosen = isa.best_for(target)
    engine = Pairs(chosen, row) if attention.dtype == BF16 and (row := chosen.dot(BF16)) else Floats(chosen)
    panels = Panels(engine, attention.dtype, attention.head_dim, attention.value_dim)
    if not queries_at_once(panels, attention.query[-2] or 2**31):
        return NoKernel("its heads do not fit on a kernel's stack")
    return Kernel(f"{chosen.name} {engine.name}", functools.partial(_build, attention, panels))


def _build(attention: Attention, panels: Panels, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    stacks = {
        name: Stack(attention.reordered(name, tensors.sizes(value)), name in attention.tokens_first)
        for name, value in given.items()
    }
    whole = Stack([*stacks["query"].sizes[:-1], attention.value_dim], "result" in attention.tokens_first)
    key, value, inputs = stacks["key"], stacks["value"], dict(given)

    def packed(name: str, words: Size, pack: Callable[[Stack, Buffer, Buffer], None]) -> Value:
        def body(*given: Any) -> None:
            pack(Stack(given[:-2], stack.tokens_first), *given[-2:])

        stack = stacks[name]
        grid = [ceil_div(stack.rows, panels.panel), stack.count]
        return dispatch(f"{symbol}_{name}s", grid, stack.sizes, [given[name]], [([words], I32)], body)[0]

    inputs["key"] = packed("key", panels.keys_at(key.count, 0, key.rows), panels.pack_keys)
    inputs["value"] = packed("value", panels.values_at(value.count, 0, 0, value.rows), panels.pack_values)
    if attention.mask and attention.mask.dtype == BOOL:
        inputs["mask"] = tensors.elementwise([given["mask"]], I8, lambda kept: kept.to(I8))
    stacks["result"] = whole

    def attend(*given: Any) -> None:
        rest = iter(given)
        inside = {name: Stack(list(itertools.islice(rest, len(s.sizes))), s.tokens_first) for name, s in stacks.items()}
        Queries(attention, panels, inside, dict(zip(stacks, rest, strict=True))).attend()

    grid = [ceil_div(whole.rows, queries_at_once(panels, whole.rows)), whole.count]
    sizes = [size for stack in stacks.values() for size in stack.sizes]
    output = attention.reordered("result", whole.sizes), given["query"].type.element
    return dispatch(f"{symbol}_attend", grid, sizes, list(inputs.values()), [output], attend)
