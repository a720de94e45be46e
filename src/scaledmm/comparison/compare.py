"""Compiles a program with and without its taps, runs both beside eager, and fills the report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from scaledmm import api, pipeline
from scaledmm.comparison import taps, tolerances
from scaledmm.comparison.lockstep import Finding, Lockstep, worst
from scaledmm.comparison.report import Report, Row
from scaledmm.errors import InputError
from scaledmm.importer.origins import origin_of
from scaledmm.importer.trace import Trace
from scaledmm.options import Options
from scaledmm.runtime.boundary import TORCH
from scaledmm.targets import gpu

if TYPE_CHECKING:
    from scaledmm.pipeline import Source

_Calls = Sequence[Mapping[str, Any]]  # the manifest's row for each matmul


def traced(source: Source, options: Options) -> Trace:
    if isinstance(source, Path) and source.suffix == ".mlir":
        raise InputError(f"{source} is MLIR, which eager PyTorch cannot run; verify the .pt2 file that it came from")
    return pipeline.trace(source, options)


def compare(trace: Trace, inputs: Sequence[Tensor], options: Options) -> Report:
    shipped, calls = _run(trace, inputs, options)
    chosen = taps.choose(trace)
    outputs = taps.output_names(trace)
    inner = [name for name in chosen.names if name not in outputs]
    results = _run(taps.returning(trace, inner), inputs, options)[0] if inner else shipped
    tapped, values = results[: len(shipped)], dict(zip([*outputs, *inner], results, strict=True))
    lockstep = Lockstep(trace, options.v1_scales, {name: values[name] for name in chosen.names}, chosen.matmuls)
    followed = lockstep.outputs(inputs)
    eager = Lockstep(trace, options.v1_scales).outputs(inputs)
    rows = [*_matmul_rows(lockstep.findings, calls), *_operation_rows(lockstep.findings)]
    for spec, *versions in zip(trace.signature.outputs, shipped, tapped, followed, eager, strict=True):
        rows += _output_rows(spec.name, chosen.requantises, *versions)
    return Report(options.target.name, tuple(rows))


def _run(trace: Trace, inputs: Sequence[Tensor], options: Options) -> tuple[list[Tensor], _Calls]:
    gpu.check_device(options.target.name)
    executable = api.compile_trace(trace, options, None)._executable
    return executable.call(inputs, TORCH)[0], executable.folder.manifest.calls


def _matmul_rows(findings: Sequence[Finding], calls: _Calls) -> Iterator[Row]:
    left = list(calls)
    for finding in findings:
        if finding.sizes is not None:
            layer = origin_of(finding.node).layer
            call = next((call for call in left if _describes(call, layer, finding.sizes)), None)
            if call is not None:
                left.remove(call)
            recipe, kernel = (call["recipe"], call["kernel"]) if call else ("unquantised", "IREE's own")
            eager: Any = "PyTorch" if finding.by_pytorch else "reference"
            yield Row("matmul", layer, recipe, finding.sizes, kernel, eager, finding.error)


def _describes(call: Mapping[str, Any], layer: str, sizes: tuple[int, int, int]) -> bool:
    return call["layer"] == layer and all(call[axis] in (None, size) for axis, size in zip("mnk", sizes, strict=True))


def _operation_rows(findings: Sequence[Finding]) -> Iterator[Row]:
    """A row for each operation that is wrong, and one for all the rest."""
    others = [finding for finding in findings if finding.sizes is None]
    for finding in others:
        if finding.error > 1:
            what = f"up to {finding.node.name}"
            yield Row("operation", origin_of(finding.node).layer, what, (), "", "PyTorch", finding.error)
    if right := [finding.error for finding in others if finding.error <= 1]:
        yield Row("operation", "", f"other values ({len(right)})", (), "", "PyTorch", max(right))


def _output_rows(
    name: str, requantises: bool, shipped: Tensor, tapped: Tensor, followed: Tensor, eager: Tensor
) -> Iterator[Row]:
    shape = tuple(shipped.shape)
    yield Row("output", name, "step by step", shape, "", "PyTorch", worst(tolerances.elementwise(tapped, followed)))
    error, allowed = tolerances.end_to_end(shipped, tapped, eager, requantises)
    share = error / allowed if allowed else math.inf if error else 0.0
    yield Row("end to end", name, f"end to end ({error:.1e})", shape, "", "PyTorch", share)
