"""From a checkpoint to a trace, and on to a compiled folder, with one weight in memory at a time."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import tempfile
from pathlib import Path

import torch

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
from scaledmm.core.progress import Progress
from scaledmm.driver import pipeline
from scaledmm.importer.graphs.trace import Trace
from scaledmm.quantisation.lazy import Lazy
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.llm import settings

_FEW_LAYERS = 4


def trace(folder: Path, choices: Choices) -> Trace:
    """With every weight in memory, so that eager can run it too."""
    assembly = assembled(folder, choices)
    return generation.trace(assembly.filled(lambda tensor: tensor.load()), assembly.settings)


def compile(folder: Path, output: Path, options: Options, choices: Choices) -> None:
    staging.check_destination(output)
    assembly = assembled(folder, choices)
    # Tracing reads no data, and memory that is never written takes no space.
    step = assembly.filled(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
    # Verifying between passes is half of IREE's time, and shows nothing in many equal layers that it does not in a few.
    options = dataclasses.replace(generation.with_decode_entry(options), verify_passes=assembly.layers <= _FEW_LAYERS)
    with Progress() as progress, tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = text_files(folder, Path(scratch))
        files[settings.FILE] = Path(scratch, settings.FILE)
        files[settings.FILE].write_text(json.dumps(records.encode(assembly.settings)))
        progress.stage("tracing", 0)
        traced = generation.trace(step, assembly.settings)
        _stream_weights(traced, assembly.tensors, progress)
        progress.stage("compiling", 30)
        pipeline.build(pipeline.read(traced, options), options, output, files)


def assembled(folder: Path, choices: Choices) -> Assembly:
    trial.refuse_unsupported(Fields.read(folder / "config.json"))
    sizes, widths = (choices.context, choices.rows), (choices.activations, choices.head)
    with_weights = functools.partial(assemble, folder, choices.plan, choices.dtype, *sizes, *widths)
    assembly = with_weights()  # finds every fault before a calibration takes its minutes
    return with_weights(calibrated(folder, choices)) if choices.calibration else assembly


def _stream_weights(traced: Trace, tensors: dict[str, Lazy], progress: Progress) -> None:
    """Has each weight read when it is written out."""
    sizes = {tensor: math.prod(tensor.shape) for tensor in tensors.values()}
    total = sum(sizes.values())

    def load(tensor: Lazy) -> torch.Tensor:
        # Passes read single numbers, to compare them, and E8M0 scales, for their range.
        if math.prod(tensor.shape) > 1 and tensor.dtype != torch.float8_e8m0fnu:
            progress.stage("writing weights", 80)
        progress.advance(20 * sizes.pop(tensor, 0) / total)
        return tensor.load()

    for node, constant in traced.constants.items():
        if constant.name in tensors:
            traced.constants[node] = dataclasses.replace(constant, load=functools.partial(load, tensors[constant.name]))
