"""From a checkpoint to a trace, and on to a compiled folder, with one weight in memory at a time."""

from __future__ import annotations

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import torch

from scaledmm import subprocesses
from scaledmm.checkpoints.calibrating import calibrated
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.files.tokenizer import text_files
from scaledmm.checkpoints.models import trial
from scaledmm.checkpoints.models.assembly import Assembly, assemble
from scaledmm.checkpoints.models.screening import check_config as check_config
from scaledmm.checkpoints.tasks import generation
from scaledmm.core import records
from scaledmm.core.fields import Fields
from scaledmm.core.options import Options
from scaledmm.core.progress import compile_stage
from scaledmm.driver import pipeline
from scaledmm.importer.graphs.trace import Trace
from scaledmm.quantisation.lazy import Lazy
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.llm import settings

_FEW_LAYERS = 4


def trace(folder: Path, choices: Choices, fixed: bool = False) -> Trace:
    """With every weight in memory, so that eager can run it too. `fixed` asks for the prefill of `fixed_steps`."""
    assembly = assembled(folder, _for_static_sizes(choices) if fixed else choices)
    count = generation.fixed_counts(assembly.settings, None, None)[settings.PREFILL] if fixed else None
    return generation.trace(assembly.filled(lambda tensor: tensor.load()), assembly.settings, count)


def compile(folder: Path, output: Path, options: Options, choices: Choices) -> None:
    staging.check_destination(output)
    assembly = assembled(folder, choices)
    if choices.context is None:
        settings.warn_if_shortened(assembly.settings)
    step = assembly.filled(_unwritten)
    # Verifying between passes is half of IREE's time, and shows nothing in many equal layers that it does not in a few.
    options = dataclasses.replace(generation.with_decode_entry(options), verify_passes=assembly.layers <= _FEW_LAYERS)
    with compile_stage("tracing"), tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = _files(folder, assembly, Path(scratch))
        traced = generation.trace(step, assembly.settings)
        _stream_weights(traced, assembly.tensors)
        pipeline.build(pipeline.read(traced, options), options, output, files)


@compile_stage("tracing")
def fixed_steps(
    folder: Path, choices: Choices, prefill: int | None, function: str | None
) -> tuple[dict[str, Trace], dict[str, bytes]]:
    """With one weight in memory at a time."""
    assembly = assembled(folder, _for_static_sizes(choices))
    if choices.context is None:
        settings.warn_if_shortened(assembly.settings)
    counts, step = generation.fixed_counts(assembly.settings, prefill, function), assembly.filled(_unwritten)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = {name: path.read_bytes() for name, path in _files(folder, assembly, Path(scratch)).items()}
    traces = {name: generation.trace(step, assembly.settings, count) for name, count in counts.items()}
    for traced in traces.values():
        _stream_weights(traced, assembly.tensors)
    return traces, files


def _for_static_sizes(choices: Choices) -> Choices:
    """Such a step computes over its whole cache, which therefore holds one sequence by default."""
    return dataclasses.replace(choices, rows=choices.rows or 1)


def _unwritten(tensor: Lazy) -> torch.Tensor:
    """Tracing reads no data, and memory that is never written takes no space."""
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def _files(folder: Path, assembly: Assembly, scratch: Path) -> dict[str, Path]:
    (scratch / settings.FILE).write_text(json.dumps(records.encode(assembly.settings)))
    return text_files(folder, scratch) | {settings.FILE: scratch / settings.FILE}


def assembled(folder: Path, choices: Choices) -> Assembly:
    trial.refuse_unsupported(Fields.read(folder / "config.json"))
    sizes, widths = (choices.context, choices.rows), (choices.activations, choices.head)
    with_weights = functools.partial(assemble, folder, choices.plan, choices.dtype, *sizes, *widths)
    assembly = with_weights()  # finds every fault before a calibration takes its minutes
    return with_weights(calibrated(folder, choices)) if choices.calibration else assembly


def _stream_weights(traced: Trace, tensors: dict[str, Lazy]) -> None:
    """Has each weight read when it is written out."""
    for node, constant in traced.constants.items():
        if constant.name in tensors:
            load = functools.partial(_load, tensors[constant.name])
            traced.constants[node] = dataclasses.replace(constant, load=load)


def _load(tensor: Lazy) -> torch.Tensor:
    """torch's threads wait for each other at every op, so one that shares its core with IREE would hold up all."""
    threads = torch.get_num_threads()
    if threads == 1 or not subprocesses.is_busy():
        return tensor.load()
    torch.set_num_threads(threads - 1)
    try:
        return tensor.load()
    finally:
        torch.set_num_threads(threads)
