"""A scaled matmul in an FX graph whose A or B comes from one of torchao's quantisers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import E2M1, E8M0, F32
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.formats.recipes import ROW_WISE
from scaledmm.formats.rules import RULES, Rule
from scaledmm.importer.fusion import swizzle
from scaledmm.importer.fusion.graphs import graph_of
from scaledmm.importer.fusion.patterns import Matcher, same_sequence
from scaledmm.importer.graphs.editing import V2, aten, example, hint, is_grouped_mm, named_arguments
from scaledmm.importer.graphs.trace import Trace

_SOURCES = (torch.bfloat16, torch.float32, torch.float16)


@dataclass(frozen=True)
class Quantised:
    rule: Rule
    x: Node  # of any shape, with the elements of [M, K]
    calibration: Node | None
    k: int
    swizzled: bool  # whether the scales are swizzled on their way to the matmul


def first_scale(arguments: dict[str, Any], side: str) -> Any:
    scales = arguments.get(f"scale_{side}")
    return next(iter(scales), None) if isinstance(scales, list) else scales


def recognise(trace: Trace, matmul: Node) -> Quantised | None:
    arguments = named_arguments(matmul)
    a, scale_a, scale_b = arguments["self"], first_scale(arguments, "a"), first_scale(arguments, "b")
    if scale_a is None or scale_b is None or example(a).dim() != 2:
        return None
    rows, stored_k = hint(example(a).shape[0]), example(a).shape[1]
    if not rows or not isinstance(stored_k, int) or not stored_k:
        return None
    for rule in _candidates(a, scale_a, scale_b):
        k = stored_k * rule.element.per_byte
        grid = rule.scale.grid(rows, k)
        plain = None if rule.scale.dtype == F32 else swizzle.before_swizzle(scale_a, *grid)
        if is_grouped_mm(matmul):
            fits = rule.scale == ROW_WISE.scale and [example(x).dim() for x in (scale_a, arguments["mat2"])] == [1, 3]
        else:
            fits = _can_take_plain_scales(matmul, arguments, grid[1]) if plain else _is_plain(scale_a, rule, grid)
        if fits and k % (rule.scale.block_k or k) == 0 and (found := _inputs(trace, rule, a, plain or scale_a)):
            return Quantised(rule, *found, k, swizzled=plain is not None)
    return None


def recognise_b(trace: Trace, matmul: Node) -> Quantised | None:
    """For a static N. Float32 scales of blocks are left out, since B's have layouts of their own."""
    arguments = named_arguments(matmul)
    b, scale_a, scale_b = _before_transpose(arguments["mat2"]), first_scale(arguments, "a"), first_scale(arguments, "b")
    if b is None or scale_a is None or scale_b is None or not all(isinstance(s, int) and s for s in example(b).shape):
        return None
    n, stored_k = example(b).shape
    for rule in _candidates(b, scale_b, scale_a):
        k, is_float = stored_k * rule.element.per_byte, rule.scale.dtype == F32
        grid = rule.scale.grid(n, k)
        swizzled = None if is_float else swizzle.before_swizzle(scale_b, *grid)
        scales = swizzled or (is_float and _before_transpose(scale_b)) or scale_b
        fits = not (is_float and rule.scale.block_k) and k % (rule.scale.block_k or k) == 0
        if fits and _count(scales) == grid[0] * grid[1] and (found := _inputs(trace, rule, b, scales)):
            return Quantised(rule, *found, k, swizzled=swizzled is not None)
    return None


def _before_transpose(node: Node) -> Node | None:
    """Of a matrix."""
    if example(node).dim() != 2 or node.target not in (aten.t.default, aten.transpose.int, aten.permute.default):
        return None
    given: Any = node.args[1:]
    axes = given[0] if node.target is aten.permute.default else given or (1, 0)
    swaps = axes[0] % 2 != (0 if node.target is aten.permute.default else axes[1] % 2)
    return node.all_input_nodes[0] if swaps else None


def _candidates(a: Node, scale_a: Node, scale_b: Node) -> Iterator[Rule]:
    """With one row, a scale for the row is one for the tensor. B's scale then tells which the call means."""
    types = [dtypes.name_of(example(node).dtype) for node in (a, scale_a)]
    for rule in RULES.values():
        tensor_wise = rule.scale.block_rows is None
        if [rule.element.name, rule.scale.dtype.name] == types and (not tensor_wise or _count(scale_b) == 1):
            yield rule


def _count(node: Node) -> int | None:
    count = example(node).numel()
    return count if isinstance(count, int) else None


def _is_plain(scales: Node, rule: Rule, grid: tuple[int, int]) -> bool:
    """Whether the call would read the shape that the `quantise` op gives as it reads this one."""
    shape = tuple(hint(size) for size in example(scales).shape)
    if rule.scale.block_rows is None:
        return _count(scales) == 1
    return shape == grid or (rule.scale.dtype != F32 and shape == (grid[0] * grid[1],))


def _can_take_plain_scales(matmul: Node, arguments: dict[str, Any], columns: int) -> bool:
    """Both sides must change their layout, and a call that the verifier would refuse must stay as it is."""
    scale_a, scale_b, n = first_scale(arguments, "a"), first_scale(arguments, "b"), example(arguments["mat2"]).shape[-1]
    if not isinstance(n, int) or _count(scale_b) != SWIZZLE_32_4_4.size(n, columns):
        return False
    if matmul.target is V2:
        return all(list(arguments[f"swizzle_{side}"][:1]) == [SWIZZLE_32_4_4.swizzle] for side in "ab")
    is_mx, is_fp4 = _is(scale_a, E8M0.name), _is(arguments["self"], E2M1.name)
    return arguments["scale_result"] is None and (is_mx or is_fp4) and example(scale_a).dtype == example(scale_b).dtype


def _is(node: Node, dtype: str) -> bool:
    return example(node).dtype == getattr(torch, dtype)


def _inputs(trace: Trace, rule: Rule, elements: Node, scales: Node) -> tuple[Node, Node | None] | None:
    for source in _SOURCES:
        graph, matcher = graph_of(rule, source), Matcher(trace)
        if graph and matcher.matches(graph.scales, scales) and matcher.matches(graph.elements, elements):
            calibration = matcher.bound.get(graph.calibration)
            if calibration is not None and _count(calibration) != 1:
                return None
            # Only the FP8 rules round in the activation's type; the others may read it before it is widened.
            allowed = (source,) if rule.scale.dtype == F32 else _SOURCES
            earlier = same_sequence(matcher.bound[graph.x])
            x = [node for node in earlier if example(node).dtype in allowed][-1]
            sizes = [hint(example(node).numel()) for node in (x, elements)]
            return (x, calibration) if sizes[1] and sizes[0] == sizes[1] * rule.element.per_byte else None
    return None
