"""Compiles a program with and without its taps, runs both beside eager, and fills the report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from scaledmm import api, pipeline
from scaledmm.comparison import taps, tolerances
from scaledmm.comparison.lockstep import Compiled, Lockstep, worst
from scaledmm.comparison.report import Report, Row
from scaledmm.errors import InputError
from scaledmm.importer.trace import Trace
from scaledmm.options import Options
from scaledmm.runtime.boundary import TORCH
from scaledmm.targets import gpu

if TYPE_CHECKING:
    from scaledmm.pipeline import Source

_Calls = Sequence[Mapping[str, Any]]  # the manifest's row for each matmul


def traced(source: Source, options: Options) -> Trace:
    if pipeline.is_mlir(source):
        raise InputError(f"{source} is MLIR, which eager PyTorch cannot run; verify the .pt2 file that it came from")
    return pipeline.trace(source, options)


def compare(trace: Trace, inputs: Sequence[Tensor], options: Options) -> Report:
    shipped, calls = _run(trace, inputs, options)
    chosen = taps.choose(trace)
    outputs = taps.output_names(trace)
    inner = [name for name in chosen.names if name not in outputs]
    results = _run(taps.returning(trace, inner), inputs, options)[0] if inner else shipped
    tapped, values = results[: len(shipped)], dict(zip([*outputs, *inner], results, strict=True))
    compiled = Compiled({name: values[name] for name in chosen.names}, chosen.matmuls, calls)
    lockstep = Lockstep(trace, options.v1_scales, compiled)
    followed = lockstep.outputs(inputs)
    eager = Lockstep(trace, options.v1_scales).outputs(inputs)
    rows = _summarised(lockstep.rows)
    for spec, *versions in zip(trace.signature.outputs, shipped, tapped, followed, eager, strict=True):
        rows += _output_rows(spec.name, chosen.requantises, *versions)
    return Report(options.target.name, tuple(rows))


def _run(trace: Trace, inputs: Sequence[Tensor], options: Options) -> tuple[list[Tensor], _Calls]:
    gpu.check_device(options.target.name)
    executable = api.compile_trace(trace, options, None)._executable
    return executable.call(inputs, TORCH)[0], executable.folder.manifest.calls


def _summarised(rows: Sequence[Row]) -> list[Row]:
    """One row stands for all the operations that are right."""
    right = [row.error for row in rows if row.kind == "operation" and row.ok]
    summary = [Row("operation", "", f"other values ({len(right)})", (), max(right))] if right else []
    return [row for row in rows if row.kind == "matmul" or not row.ok] + summary


def _output_rows(
    name: str, requantises: bool, shipped: Tensor, tapped: Tensor, followed: Tensor, eager: Tensor
) -> Iterator[Row]:
    shape = tuple(shipped.shape)
    yield Row("output", name, "step by step", shape, worst(tolerances.elementwise(tapped, followed)))
    error, allowed = tolerances.end_to_end(shipped, tapped, eager, requantises)
    share = error / allowed if allowed else math.inf if error else 0.0
    yield Row("end to end", name, f"end to end ({error:.1e})", shape, share)
