"""Gives a signature's symbols the names of the user's `Dim`s, so that messages use them."""

from __future__ import annotations

import keyword
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from scaledmm.core import expressions
from scaledmm.core.signature import Signature, TensorSpec, Tree
from scaledmm.importer.exporting.constraints import in_symbols


def named(signature: Signature, exported: ExportedProgram) -> Signature:
    """A saved program has lost the names, and is left as it is."""
    values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    sizes: list[Any] = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    environment = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    symbols, names = signature.sources(), dict[str, str]()
    for source, name in environment.source_name_to_debug_name.items() if environment else ():
        usable = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        if (symbol := in_symbols(source, signature)) in symbols and usable and name not in (*symbols, *names.values()):
            names[symbol] = name
    return with_symbols(signature, names)


def with_symbols(signature: Signature, names: Mapping[str, str]) -> Signature:
    def renamed(item: Any) -> Any:
        if isinstance(item, TensorSpec):
            return replace(item, shape=renamed(item.shape))
        if isinstance(item, Tree):
            value = renamed(item.value) if item.kind == "size" else item.value
            return replace(item, value=value, children=renamed(item.children))
        if isinstance(item, dict):
            return {renamed(symbol): value for symbol, value in item.items()}
        if isinstance(item, tuple):
            return tuple(map(renamed, item))
        return expressions.renamed(item, names) if isinstance(item, str) else item

    fields = "inputs", "outputs", "result", "ranges", "guards", "example", "traced", "other_branches"
    return replace(signature, **{field: renamed(getattr(signature, field)) for field in fields})
