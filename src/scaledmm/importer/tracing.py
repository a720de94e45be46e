"""From an exported program to the trace that is compiled."""

from __future__ import annotations

from dataclasses import replace

from torch.export import ExportedProgram

from scaledmm.importer import fusion
from scaledmm.importer.exporting import constraints, export
from scaledmm.importer.graphs.trace import Trace


def traced(program: ExportedProgram, fuses: bool = True, of_b: bool = False) -> Trace:
    """Its signature notes the sizes that export saw, since fusing the quantisers lifts torchao's limit on rows."""
    trace = export.trace(program)
    if region := constraints.traced_region(trace.signature):
        trace.signature = replace(trace.signature, traced=(region,))
    if fuses:
        fusion.fuse_quantisers(trace, of_b)
    return trace
