"""Which PyTorch operations are rewritten into simpler ones before the import."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch_mlir.extras.fx_importer import _get_mlir_op_name_for_schema

from scaledmm.importer import workarounds
from scaledmm.importer.editing import aten
from scaledmm.ir.bindings import new_context

Table = dict[Any, Callable[..., Any]]

# The Torch dialect has these, but IREE fails on them, or on some of their arguments.
_NOT_LOWERED = (aten._native_batch_norm_legit, aten.logsumexp)


def decompositions(program: torch.export.ExportedProgram) -> Table:
    """PyTorch's own decompositions, only for what the toolchain lacks: each one moves roundings away from eager's."""
    composite = torch.export.default_decompositions()
    used = {node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    opened = {op: composite[op] for op in used if _is_lacking(op) and op in composite}
    return _lacking() | opened | workarounds.DECOMPOSITIONS


@functools.cache
def _lacking() -> Table:
    known = {**decomposition_table, **torch._decomp._core_aten_decompositions_post_autograd()}
    return {op: rule for op, rule in known.items() if isinstance(op, torch._ops.OpOverload) and _is_lacking(op)}


def _is_lacking(op: torch._ops.OpOverload) -> bool:
    if op.overloadpacket in _NOT_LOWERED:
        return True
    name = _get_mlir_op_name_for_schema(op._schema)
    return op.namespace == "aten" and not op._schema.is_mutable and not _context().is_registered_operation(name)


_context = functools.cache(new_context)
