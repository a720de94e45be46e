"""Finds where a module takes other branches, at the sizes that a model accepts and its export never saw.

Export assumes that a dynamic size is at least 2, and torchao holds it to one side of 128 rows. A branch that those
ranges decide leaves no guard. So the module is exported again at such a size, which gives a graph and the region of
sizes that it holds for. The region is accepted if that graph is the same, or else if the results are. Then the next
size that lies in no region has its turn.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shapes_config

from scaledmm.core.signature import Range, Region, Signature
from scaledmm.errors import Error, InputError
from scaledmm.importer import frozen
from scaledmm.importer.branches import programs, regions, results, verdicts
from scaledmm.importer.branches.graphs import is_same_graph
from scaledmm.importer.exporting import originals, samples, signatures, snapshots
from scaledmm.importer.graphs.trace import Trace

_MAX_EXPORTS = 16  # a size that these do not reach is refused


def settled(trace: Trace, original: ExportedProgram, module: torch.nn.Module | None, v1_scales: str) -> Signature:
    """The signature of `trace`, which comes from `original`, with the regions that are right and those that are not."""
    if module is not None:
        return _examined(trace, original, module, v1_scales)
    if checked := verdicts.kept(original):
        return checked.applied(trace.signature)
    return programs.examined(trace, original, v1_scales)


def check_source(trace: Trace, original: ExportedProgram, module: torch.nn.Module, v1_scales: str) -> None:
    """Refuses a module that is not the one that was exported."""
    if not original.example_inputs:
        raise InputError("the program holds no example inputs to call the module with; export it again")
    sizes = trace.signature.example_sizes()
    again, _ = _exported_at(sizes, trace.signature, original, module)
    if not (again and is_same_graph(original, again, sizes)) and not results.agree(
        trace, original, module, sizes, v1_scales
    ):
        raise InputError(
            "the module gives other results than the program, or fails, on the example inputs; pass the module that "
            "was exported, in the same mode"
        )


def _examined(trace: Trace, original: ExportedProgram, module: torch.nn.Module, v1_scales: str) -> Signature:
    signature, unknown, passed = trace.signature, list[Region](), set[tuple[int, ...]]()
    if 1 << len(signature.example) >= _MAX_EXPORTS and (region := _traced_from_one(trace, original, module)):
        signature = replace(signature, traced=(*signature.traced, region))
    for _ in range(_MAX_EXPORTS):
        sizes = regions.next_sizes(signature, [*signature.traced, *signature.other_branches, *unknown], passed)
        if sizes is None:
            break
        try:
            again, region = _exported_at(sizes, signature, original, module)
        except frozen.FrozenStateError:
            signature = replace(signature, other_branches=(*signature.other_branches, regions.alike(sizes)))
            continue
        same = again is not None and is_same_graph(original, again, sizes)
        if same or results.agree(trace, original, module, sizes, v1_scales):
            signature = replace(signature, traced=(*signature.traced, region or regions.exactly(sizes)))
            unknown += [] if region else [regions.alike(sizes)]
        else:
            signature = replace(signature, other_branches=(*signature.other_branches, region or regions.alike(sizes)))
    for symbol in signature.example:
        sizes = {**signature.example, symbol: 0}
        idle = 0 in signature.ranges.get(symbol, Range()) and regions.is_idle(signature, sizes)
        if idle and results.differ_when_empty(signature, original, module, sizes, v1_scales):
            signature = replace(signature, other_branches=(*signature.other_branches, regions.exactly({symbol: 0})))
    return signature


def _traced_from_one(trace: Trace, original: ExportedProgram, module: torch.nn.Module) -> Region:
    """With many dynamic sizes, too many mixes of ones exist to export each. One export can stand for most of them.

    It assumes only that sizes are at least 1, so a branch in Python leaves a guard. An op's own leaves none.
    """
    sizes = trace.signature.example
    with snapshots.LOCK, shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        again, region = _exported_at(sizes, trace.signature, original, module, from_one=True)
    if not (region and again and is_same_graph(original, again, sizes)):
        return ()
    return (*region, *map(regions.outside, programs.suspects(original.graph, trace.signature)))


def _exported_at(
    sizes: Mapping[str, int],
    signature: Signature,
    original: ExportedProgram,
    module: torch.nn.Module,
    from_one: bool = False,
) -> tuple[ExportedProgram | None, Region]:
    """Nothing if export fails there."""
    tensors, dynamic = samples.example_at(sizes, signature, original), torch.export.ShapesCollection()
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        varying = [axis for axis, size in enumerate(spec.shape) if isinstance(size, str) and tensor.shape[axis] > 1]
        dynamic[tensor] = dict.fromkeys(varying, Dim.AUTO)
    try:
        again = frozen.exported(module, *originals.arguments(original, tensors), dynamic)
        return again, regions.of_export(signatures.from_exported(again), signature, sizes, from_one)
    except frozen.FrozenStateError:
        raise
    except Error:
        return None, ()
