"""The ranges and guards that an export holds for, as conditions that a call can check."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

from scaledmm.core import expressions
from scaledmm.core.signature import Range, Region, Signature, TensorSpec, Tree
from scaledmm.errors import UnsupportedProgramError

_SPECIALISED_BELOW = 2  # export traces as if sizes were at least this, yet eager accepts 0 and 1
_LAYOUT_QUERIES = (".stride()", ".storage_offset()")  # inputs are made contiguous, so these guards say nothing


def constrained(signature: Signature, programs: list[ExportedProgram]) -> Signature:
    """Adds the ranges and guards, and refuses sizes that a call's shapes would not settle."""
    known = signature.sources().keys()
    sizes = [size for spec in signature.inputs for size in spec.shape]
    sizes += [leaf.value for leaf in signature.result.walk() if leaf.kind == "size" and isinstance(leaf.value, str)]
    for size in sizes:
        if size is not None and not expressions.symbols(size) <= known:
            raise UnsupportedProgramError(f"the size {size} does not follow from the shapes of the inputs")
    ranges = {str(s): _range(bounds) for s, bounds in programs[0].range_constraints.items() if str(s) in known}
    places = dict(_tensor_places(signature))
    guards = [_translated(guard, places) for program in programs for guard in program._guards_code]
    guards += [guard for guard in _assertions(programs[0]) if expressions.symbols(guard) <= known]
    for guard in guards:
        try:
            expressions.parse(guard)
        except ValueError:
            raise UnsupportedProgramError(f"the export holds only if {guard}, which a call cannot check") from None
    return dataclasses.replace(
        signature, ranges=ranges, guards=tuple(filter(expressions.symbols, dict.fromkeys(guards)))
    )


def in_symbols(source: str, signature: Signature) -> str:
    """Export's name for a size, such as `L['x'].size()[0]`, as the signature spells it."""
    return _translated(source, dict(_tensor_places(signature)))


def traced_region(signature: Signature) -> Region:
    """Of the sizes that the signature of an export accepts, those that the export really holds for."""
    conditions = []
    for symbol in signature.sources():
        sizes = signature.ranges.get(symbol, Range())
        lowest = min(_SPECIALISED_BELOW, signature.example.get(symbol, _SPECIALISED_BELOW))
        conditions.append(f"{symbol} >= {max(sizes.lower, lowest)}")
        conditions += [] if sizes.upper is None else [f"{symbol} <= {sizes.upper}"]
    return (*conditions, *signature.guards)


def _range(bounds: Any) -> Range:
    lower, upper = float(bounds.lower), float(bounds.upper)
    return Range(
        int(bounds.lower) if lower > _SPECIALISED_BELOW else 0, None if math.isinf(upper) else int(bounds.upper)
    )


def _assertions(exported: ExportedProgram) -> Iterator[str]:
    """The conditions that export left in the graph, such as those of `torch._check`."""
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = node.args[0].meta.get("val") if isinstance(node.args[0], torch.fx.Node) else None
        if isinstance(condition, torch.SymBool):
            yield ast.unparse(ast.parse(PythonPrinter().doprint(condition.node.expr)))


def _tensor_places(signature: Signature) -> Iterator[tuple[str, TensorSpec]]:
    """Every spelling that export's guards may use for each input, such as `L['batch']['x']`."""

    def leaves(tree: Tree, paths: list[str]) -> Iterator[tuple[Tree, list[str]]]:
        if tree.kind in ("tensor", "constant"):
            yield tree, paths
        for index, child in enumerate(tree.children):
            key = tree.keys[index] if tree.keys else index
            steps = [f"[{key!r}]", *([f".{key}", f"[{index}]"] if tree.kind == "record" else [])]
            yield from leaves(child, [path + step for path in paths for step in steps])

    found: list[tuple[Tree, list[str]]] = []
    names = list(map(str, signature.arguments.keys))
    for index, (name, tree) in enumerate(zip(names, signature.arguments.children, strict=True)):
        roots = [f"L[{name!r}]"]
        variadic, _, number = name.rpartition("_")
        if index >= signature.positional:
            roots.append(f"L['kwargs'][{name!r}]")
        elif number.isdigit() and variadic not in names:
            roots.append(f"L[{variadic!r}][{number}]")
        found += leaves(tree, roots)
    tensors = [[*paths, f"L['flat_args'][{i}]"] for i, (leaf, paths) in enumerate(found) if leaf.kind == "tensor"]
    for spec, paths in zip(signature.inputs, tensors, strict=True):
        yield from ((path, spec) for path in paths)


def _translated(guard: str, places: dict[str, TensorSpec]) -> str:
    """A guard of export's, with each `L['x'].size()[0]` replaced by that size's expression."""

    class Sizes(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            match node:
                case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int() as axis)):
                    if spec := places.get(ast.unparse(tensor)):
                        return ast.parse(str(spec.shape[axis]), mode="eval").body
            return node

    if any(query in guard for query in _LAYOUT_QUERIES):
        return "True"
    return ast.unparse(Sizes().visit(ast.parse(guard, mode="eval")))
