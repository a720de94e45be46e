"""The one table of the FX graph's rewrites, which all come before the passes on MLIR."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from scaledmm import patches
from scaledmm.errors import Diagnostic
from scaledmm.importer import decompositions, fusion
from scaledmm.importer.decompositions.sizes import settle_sizes
from scaledmm.importer.fusion.swizzle import mark_swizzled_calls
from scaledmm.importer.fusion.weights import keep_weights_quantised
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.rewrites import batch_norms, channels_last, effects, interface, workarounds
from scaledmm.importer.rewrites.control_flow import flatten_bodies
from scaledmm.importer.rewrites.folding import fold_constants
from scaledmm.importer.rewrites.idle_views import skip_views


@dataclass(frozen=True)
class Rewrite:
    name: str
    function: Callable[..., list[Diagnostic] | None]  # takes `trace`, `graph` and settings by name; gives refusals
    summary: str


_WORKAROUNDS = Rewrite("work-around", workarounds.rewrite, "rewrite the ops that torch-mlir or IREE lack")
_FLATTEN = Rewrite("flatten-bodies", flatten_bodies, "bring the bodies of branches and loops into the graph")
# For the tuned kernels and for emitted TOSA, as soon as a program is traced.
FUSION = (
    _FLATTEN,
    _WORKAROUNDS,
    Rewrite("keep-weights-quantised", keep_weights_quantised, "give a linear the weight that torchao dequantises"),
    Rewrite("fuse-quantisers", fusion.fuse_quantisers, "make each quantiser of torchao's one op"),
)
# For every trace, on its way into the Torch dialect.
IMPORT = (
    _FLATTEN,
    Rewrite("settle-sizes", settle_sizes, "make numbers of the symbolic sizes that are known"),
    Rewrite("refuse-random", effects.refuse_random, "refuse the ops that draw random numbers"),
    Rewrite("keep-assertions", effects.keep_assertions, "assert on numbers, which torch-mlir does not drop"),
    Rewrite("mark-swizzled-calls", mark_swizzled_calls, "note which scales are swizzled, before that is folded"),
    Rewrite("split-batch-norms", batch_norms.split_batch_norms, "make a batch norm a product and a sum"),
    Rewrite("keep-channels-last", channels_last.keep_channels_last, "move no axes between quantised convolutions"),
    Rewrite("fold-constants", fold_constants, "compute what depends on constants alone"),
    _WORKAROUNDS,
    Rewrite("return-state", interface.return_state, "return the new value of each changed buffer"),
    Rewrite("decompose", patches.losses_taking_their_schemas()(decompositions.decompose), "leave only core ops"),
    Rewrite("skip-views", skip_views, "drop the changes of shape that cancel out"),
    Rewrite("keep-new-assertions", effects.keep_assertions, "keep the assertions of the decompositions too"),
    Rewrite("erase-placeholders", interface.erase_placeholders, "erase the unused ones that are no arguments"),
)


def run(rewrites: Iterable[Rewrite], trace: Trace, **settings: Any) -> list[Diagnostic]:
    refusals = []
    for rewrite in rewrites:
        known, taken = (
            {"trace": trace, "graph": trace.graph, **settings},
            inspect.signature(rewrite.function).parameters,
        )
        refusals += rewrite.function(**{name: value for name, value in known.items() if name in taken}) or []
    return refusals
