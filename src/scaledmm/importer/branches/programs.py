"""With no module to ask, a model takes the sizes that `program.module()` takes, where it gives what that gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from scaledmm.core.signature import Range, Region, Signature, contains, with_small_sizes
from scaledmm.importer.branches import regions, results
from scaledmm.importer.graphs import shapes_at
from scaledmm.importer.graphs.editing import is_grouped_mm, is_scaled_mm
from scaledmm.importer.graphs.trace import Trace

_MAX_SMALL = 3  # of one op's sizes at once, unless all of them are 1


def examined(trace: Trace, program: ExportedProgram, v1_scales: str) -> Signature:
    """Eager PyTorch adapts some ops to a size of 0 or 1, such as `squeeze()`. A compiled model cannot."""
    signature, refused = trace.signature, list[Region]()
    if not signature.traced:
        return signature
    (traced,) = signature.traced
    for region, sizes in suspects(trace.graph, signature).items():
        known = any(contains(each, sizes) for each in refused)
        if not known and not (program.example_inputs and results.agree(trace, program, None, sizes, v1_scales)):
            refused.append(region)
    accepted = (*with_small_sizes(traced), *map(regions.outside, refused))
    return replace(signature, traced=(accepted,) if accepted else (), other_branches=tuple(refused))


def suspects(graph: Graph, signature: Signature) -> dict[Region, dict[str, int]]:
    """Where eager gives some op another shape than the trace, or fails on it. Each region comes with a size in it."""
    seen, found = set[object](), dict[Region, dict[str, int]]()
    usual = signature.example_sizes()
    for node in filter(_may_adapt, graph.nodes):
        if (symbols := sorted(shapes_at.symbols_of(node) & usual.keys())) and (key := _likeness(node)) not in seen:
            seen.add(key)
            for small in _small_sizes(signature, symbols):
                sizes = {**usual, **small}
                if not regions.is_idle(signature, sizes) and _is_suspect(node, signature, sizes):
                    found[regions.alike({symbol: sizes[symbol] for symbol in symbols})] = sizes
    return found


def _may_adapt(node: Node) -> bool:
    """The matmuls check their own sizes on each call."""
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return callable(node.target) and not (pointwise or is_scaled_mm(node) or is_grouped_mm(node))


def _is_suspect(node: Node, signature: Signature, sizes: Mapping[str, int]) -> bool:
    kept = shapes_at.keeps_its_shape(node, sizes)
    return contains(signature.guards, sizes) if kept is None else not kept


def _small_sizes(signature: Signature, symbols: list[str]) -> Iterator[dict[str, int]]:
    free = [symbol for symbol in symbols if 0 in signature.ranges.get(symbol, Range())]
    for count in range(1, min(len(free), _MAX_SMALL) + 1):
        for chosen in itertools.combinations(free, count):
            yield from (dict(zip(chosen, sizes, strict=True)) for sizes in itertools.product((1, 0), repeat=count))
    if len(free) > _MAX_SMALL:
        yield dict.fromkeys(free, 1)


def _likeness(node: Node) -> object:
    """Equal for the same op in identical layers."""

    def spelled(item: Any) -> Any:
        if isinstance(item, Node):
            return map_aggregate(item.meta.get("val"), spelled)
        if isinstance(item, torch.Tensor):
            return item.dtype, *map(spelled, item.shape)
        return item.node.expr if isinstance(item, torch.SymInt) else repr(item)

    return node.target, map_aggregate((node.args, node.kwargs), spelled)
