"""Compiles a program with and without its probes, runs both beside eager, and fills the report."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from scaledmm.comparison import arm, probes, tolerances
from scaledmm.comparison.lockstep import Compiled, Lockstep, worst
from scaledmm.comparison.report import Report, Row
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.errors import DeviceError
from scaledmm.importer.exporting.snapshots import bytes_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.runtime.boundary import TORCH
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.host import TensorTypes
from scaledmm.simulator import calls as simulated
from scaledmm.targets import gpu

_Calls = Sequence[Mapping[str, Any]]  # the manifest's row for each matmul


def compare(
    trace: Trace,
    inputs: Sequence[Tensor],
    options: Options,
    *later: Sequence[Tensor],
    tosa_op: str | None = None,
    interpret: bool = False,
) -> Report:
    """`later` are the inputs of further calls, which find the caches as the earlier ones left them.

    With `tosa_op`, the program runs as TOSA that is built on that op, in Arm's reference model. With `interpret`,
    a GPU's code runs in the simulator.
    """
    steps = [inputs, *later]
    all_shipped, calls = _run(trace, steps, options, tosa_op, interpret)
    chosen = probes.choose(trace)
    outputs = probes.output_names(trace)
    inner = [name for name in chosen.names if name not in outputs]
    all_results = _run(probes.returning(trace, inner), steps, options, tosa_op, interpret)[0] if inner else all_shipped
    graph = arm.with_tosas_rule(trace) if options.tosa_cast else None
    all_eager = [Lockstep(trace, options.eager_v1_scales, graph=graph).outputs(given) for given in steps]
    rows = []
    for given, shipped, results, eager in zip(steps, all_shipped, all_results, all_eager, strict=True):
        probed, values = results[: len(shipped)], dict(zip([*outputs, *inner], results, strict=True))
        compiled = Compiled({name: values[name] for name in chosen.names}, chosen.references, calls)
        lockstep = Lockstep(trace, options.eager_v1_scales, compiled, graph)
        followed = lockstep.outputs(given)
        rows += _summarised(lockstep.rows)
        for spec, *versions in zip(trace.signature.outputs, shipped, probed, followed, eager, strict=True):
            rows += _output_rows(spec.name, chosen.requantises, *versions)
    if tosa_op:
        return Report(arm.NAME, tuple(dataclasses.replace(row, kernel=row.kernel and "TOSA") for row in rows))
    return Report(options.target.name, tuple(rows), interpret)


def _run(
    trace: Trace, steps: Sequence[Sequence[Tensor]], options: Options, tosa_op: str | None, interpret: bool
) -> tuple[list[list[Tensor]], _Calls]:
    if tosa_op:
        outputs, calls = arm.run(trace, steps[0], options, tosa_op)  # TOSA has no caches, so there is one step
        return [outputs], calls
    if not interpret:
        _check_device(options.target.name)
    executable = pipeline.compile_executable(trace, options, None)
    if interpret:
        return _interpreted(executable, steps), executable.folder.manifest.calls
    results = [executable.call(inputs, TORCH, checked=step > 0)[0] for step, inputs in enumerate(steps)]
    return results, executable.folder.manifest.calls


def _check_device(target: str) -> None:
    try:
        gpu.check_device(target)
    except DeviceError as error:
        raise DeviceError(f"{error}. To verify it with no GPU, add --interpret, or interpret=True") from None


def _interpreted(executable: Executable, steps: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """The simulator's child process does without torch, so tensors travel as NumPy's arrays."""
    signature = executable.signature()
    inputs, outputs = (list(map(TensorTypes, specs)) for specs in (signature.inputs, signature.outputs))
    given = [[t.as_numpy(bytes_of(x).numpy(), x.shape) for t, x in zip(inputs, step, strict=True)] for step in steps]
    return [
        [t.as_torch(y.reshape(-1).view(np.uint8), y.shape) for t, y in zip(outputs, results, strict=True)]
        for results in simulated.interpret(executable.folder, given)
    ]


def _summarised(rows: Sequence[Row]) -> list[Row]:
    """One row stands for all the operations that are right."""
    right = [row.error for row in rows if row.kind == "operation" and row.ok]
    summary = [Row("operation", "", f"other values ({len(right)})", (), max(right))] if right else []
    return [row for row in rows if row.kind != "operation" or not row.ok] + summary


def _output_rows(
    name: str, requantises: bool, shipped: Tensor, probed: Tensor, followed: Tensor, eager: Tensor
) -> Iterator[Row]:
    shape = tuple(shipped.shape)
    yield Row("output", name, "step by step", shape, worst(tolerances.elementwise(probed, followed)))
    error, allowed = tolerances.end_to_end(shipped, probed, eager, requantises)
    share = error / allowed if allowed else math.inf if error else 0.0
    yield Row("end to end", name, f"end to end ({error:.1e})", shape, share)
