"""`scaledmm.verify`: a compiled program against eager PyTorch, one operation at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from scaledmm import api, targets
from scaledmm.comparison import arm, inputs
from scaledmm.comparison.originals import compare_with_original, loaded
from scaledmm.comparison.report import Report
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.simulator.calls import check_target

__all__ = ["Report", "verify"]


def verify(
    program: api.Compilable,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    kernels: str = "tuned",
    *,
    v1_scales: str | None = None,
    tosa: bool | str = False,
    tosa_cast: bool = False,
    interpret: bool = False,
) -> Report:
    """Compiles a program, runs it once, and compares each matmul and then each output with eager.

    Args:
        program: An `ExportedProgram`, the path of a `.pt2` file, or a module to export.
        args, kwargs: The inputs to run on. By default, those that the program was exported with.
        dynamic_shapes, target, kernels, v1_scales: As for `compile`. Without `interpret`, it needs the device.
        tosa: Runs the program's TOSA in Arm's reference model instead. "matmul_t" builds it on the draft's newer op.
        tosa_cast: As `tosa`, with MX activations rounded by TOSA's own rule, there and in eager.
        interpret: Runs a CUDA or ROCm target's code in an interpreter, with no GPU. It suits small inputs.

    Returns:
        A report that prints as a table. Its `ok` says whether every error is within its bound.
    """
    tosa = tosa or tosa_cast
    options = Options(targets.resolve(target), kernels, v1_scales, fuses_b=not tosa, tosa_cast=tosa_cast)
    tosa_op = arm.chosen_op(tosa, target, kernels)
    if interpret:
        check_target(options.target)
    api.check_containers(args, kwargs)
    module = program if isinstance(program, torch.nn.Module) else None
    exporting = (None, None) if module is None else (args, kwargs)
    exported = loaded(api.as_source(program, *exporting, dynamic_shapes))
    trace = pipeline.trace(exported, options)
    tensors = inputs.from_call(trace, args, kwargs)
    return compare_with_original(trace, exported, module, tensors, options, tosa_op, interpret)
