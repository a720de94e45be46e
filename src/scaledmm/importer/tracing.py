"""From exported programs to the traces that are compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.export import ExportedProgram

from scaledmm.importer import rewriting
from scaledmm.importer.exporting import constraints, export
from scaledmm.importer.graphs.sharing import share_state
from scaledmm.importer.graphs.trace import Trace


def traced(programs: Sequence[ExportedProgram], fuses: bool = True, of_b: bool = False) -> list[Trace]:
    """The functions of one model. Each signature notes the sizes that export saw: fusing lifts torchao's limit."""
    traces = [export.trace(program) for program in programs]
    share_state(traces)
    for trace in traces:
        if region := constraints.traced_region(trace.signature):
            trace.signature = replace(trace.signature, traced=(region,))
        if fuses:
            rewriting.run(rewriting.FUSION, trace, of_b=of_b)
    return traces
