"""An exported program as a flat FX graph that rewrites may edit, with its constants beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from scaledmm.signature import Signature


@dataclass(frozen=True)
class Constant:
    name: str  # its name in the module, such as `layers.0.weight`
    load: Callable[[], torch.Tensor]


@dataclass
class Trace:
    """Every node of `graph` has `meta["val"]`. The graph returns a flat tuple of the signature's outputs."""

    exported: ExportedProgram  # functional, with tensor subclasses opened up; never edited, so eager can run it
    graph: torch.fx.Graph  # a copy of its graph, with the same node names
    constants: dict[torch.fx.Node, Constant]  # the placeholders that are not inputs
    state: dict[torch.fx.Node, torch.fx.Node]  # for each constant that a call changes, its value after the call
    signature: Signature
