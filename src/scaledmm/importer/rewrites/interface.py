"""What the graph takes and returns, as its function will."""

from __future__ import annotations

from typing import Any

import torch

from scaledmm.importer.graphs.trace import Trace


def return_state(trace: Trace) -> None:
    output = trace.graph.output_node()
    results: Any = output.args[0]
    output.args = ((*results, *trace.changed.values()),)


def erase_placeholders(trace: Trace) -> None:
    """Export bakes plain Python inputs into the graph, and leaves their placeholders unused."""
    for node in trace.graph.find_nodes(op="placeholder"):
        if not node.users and (node in trace.constants or not isinstance(node.meta.get("val"), torch.Tensor)):
            trace.graph.erase_node(node)
