"""Holds a compiled program to what the user gave: the module or program as written, and the inputs as passed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from scaledmm.comparison import tolerances
from scaledmm.comparison.compare import compare
from scaledmm.comparison.lockstep import Lockstep, worst
from scaledmm.comparison.report import Report, Row
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.errors import InputError
from scaledmm.importer import files
from scaledmm.importer.exporting import originals
from scaledmm.importer.exporting.snapshots import bytes_of
from scaledmm.importer.graphs.editing import is_scaled_mm
from scaledmm.importer.graphs.trace import Trace


def loaded(source: ExportedProgram | Path) -> ExportedProgram:
    if pipeline.is_mlir(source):
        raise InputError(
            f"{source} is MLIR or TOSA, which eager PyTorch cannot run; verify the .pt2 file that it came from"
        )
    return files.load_program(source) if isinstance(source, Path) else source


def compare_with_original(
    trace: Trace,
    program: ExportedProgram,
    module: torch.nn.Module | None,
    inputs: Sequence[Tensor],
    options: Options,
    tosa_op: str | None = None,
    interpret: bool = False,
) -> Report:
    """`compare` starts from a functional copy of `program`. More rows hold that copy to `module`, or to `program`."""
    passed = [tensor.clone() for tensor in inputs]
    report = compare(trace, passed, options, tosa_op=tosa_op, interpret=interpret)
    changed = [
        Row("input", spec.name, "changed by the call", tuple(before.shape), math.inf)
        for spec, before, after in zip(trace.signature.inputs, inputs, passed, strict=True)
        if not torch.equal(bytes_of(before), bytes_of(after))
    ]
    own = _own_results(trace, program, module, inputs, options.eager_v1_scales)
    rows = _rows(trace, Lockstep(trace, options.eager_v1_scales).outputs(inputs), own)
    return Report(report.target, (*report.rows, *rows, *changed), interpret)


def _rows(trace: Trace, copied: Sequence[Tensor], own: Sequence[Tensor]) -> Iterator[Row]:
    requantises = sum(map(is_scaled_mm, trace.graph.nodes)) > 1
    for index, (spec, got) in enumerate(zip(trace.signature.outputs, copied, strict=True)):
        share = math.inf
        if len(own) == len(copied) and own[index].dtype == got.dtype:
            error, allowed = tolerances.end_to_end(got, own[index], own[index], requantises)
            share = min(worst(tolerances.elementwise(got, own[index])), error / allowed if allowed else math.inf)
        yield Row("original", spec.name, "as written", tuple(got.shape), share)


def _own_results(
    trace: Trace, program: ExportedProgram, module: torch.nn.Module | None, inputs: Sequence[Tensor], v1_scales: str
) -> list[Tensor]:
    state = {trace.constants[node].name: trace.constants[node].load().clone() for node in trace.state}
    try:
        leaves = originals.results(module, program, inputs, state, v1_scales)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"the original fails on these inputs, inside scaledmm.emulate(): {cause}") from error
    return [leaf.cpu() for leaf in leaves if isinstance(leaf, Tensor)]
