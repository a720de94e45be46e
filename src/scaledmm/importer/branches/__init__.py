"""Finds where a module takes other branches, at the sizes that a model accepts and its export never saw.

Export assumes that a dynamic size is at least 2, and torchao holds it to one side of 128 rows. A branch that those
ranges decide leaves no guard. So the module is exported again at such a size, which gives a graph and the region of
sizes that it holds for. The region is accepted if that graph is the same, or else if the results are. Then the next
size that lies in no region has its turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.export import Dim, ExportedProgram

from scaledmm.core.signature import Region, Signature
from scaledmm.errors import Error
from scaledmm.importer import export, originals, signatures
from scaledmm.importer.branches import regions, results
from scaledmm.importer.branches.graphs import is_same_graph
from scaledmm.importer.trace import Trace

_MAX_EXPORTS = 16  # a call at a size that these do not reach gets a warning


def examined(trace: Trace, original: ExportedProgram, module: torch.nn.Module, v1_scales: str) -> Signature:
    """The signature of `trace`, which comes from `original`, with the regions that are right and those that are not."""
    signature, unknown = trace.signature, list[Region]()
    for _ in range(_MAX_EXPORTS):
        sizes = regions.next_sizes(signature, [*signature.traced, *signature.other_branches, *unknown])
        if sizes is None:
            break
        again, region = _exported_at(sizes, signature, original, module)
        same = again is not None and is_same_graph(original, again, sizes)
        if same or results.agree(trace, original, module, sizes, v1_scales):
            signature = replace(signature, traced=(*signature.traced, region or regions.exactly(sizes)))
            unknown += [] if region else [regions.alike(sizes)]
        else:
            signature = replace(signature, other_branches=(*signature.other_branches, region or regions.alike(sizes)))
    return signature


def _exported_at(
    sizes: Mapping[str, int], signature: Signature, original: ExportedProgram, module: torch.nn.Module
) -> tuple[ExportedProgram | None, Region]:
    """Nothing if export fails there."""
    tensors, dynamic = [], torch.export.ShapesCollection()
    shapes = regions.shapes(signature, sizes)
    for spec, shape, example in zip(signature.inputs, shapes, originals.example_tensors(original), strict=True):
        tensor = torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype, device=example.device)
        dynamic[tensor] = {a: Dim.AUTO for a, size in enumerate(spec.shape) if isinstance(size, str) and shape[a] > 1}
        tensors.append(tensor)
    with contextlib.suppress(Error):
        again = export.export(module, *originals.arguments(original, tensors), dynamic)
        return again, regions.of_export(signatures.from_exported(again), signature, sizes)
    return None, ()
