"""From a checkpoint to a trace, and on to a compiled folder, with one weight in memory at a time."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import tempfile
from pathlib import Path

import torch
from torch.export import Dim

from scaledmm.checkpoints.assembly import Step, assemble
from scaledmm.checkpoints.progress import Progress
from scaledmm.checkpoints.stored import Lazy
from scaledmm.checkpoints.tokenizer import text_files
from scaledmm.checkpoints.views import skip_views
from scaledmm.core import records
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer import export
from scaledmm.importer.trace import Constant, Trace
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.llm import settings

_EXAMPLE_TOKENS = 16
_FEW_LAYERS = 4


def trace(folder: Path, quantize: str | None, dtype: str | None) -> Trace:
    """With every weight in memory, so that eager can run it too."""
    return _trace(assemble(folder, quantize, dtype).filled(lambda tensor: tensor.load()))


def compile(folder: Path, output: Path, options: Options, quantize: str | None, dtype: str | None) -> None:
    assembly = assemble(folder, quantize, dtype)
    # Tracing reads no data, and memory that is never written takes no space.
    step = assembly.filled(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
    options = _for_generating(options, len(step.model.layers))
    generation = settings.of_checkpoint(folder, step.context, step.vocabulary)
    staging.check_destination(output)
    with Progress() as progress, tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = text_files(folder, Path(scratch))
        files[settings.FILE] = Path(scratch, settings.FILE)
        files[settings.FILE].write_text(json.dumps(records.encode(generation)))
        progress.stage("tracing", 0)
        traced = _trace(step)
        _stream_weights(traced, assembly.tensors, progress)
        progress.stage("compiling", 30)
        pipeline.build(pipeline.read(traced, options), options, output, files)


def _for_generating(options: Options, layers: int) -> Options:
    """Only the tuned CPU attention takes its position in a buffer, which lets IREE reuse a token's command buffer.

    Verifying between passes is half of IREE's time with both entry points, and shows nothing in many equal layers
    that it does not in a few.
    """
    if (options.target.backend, options.kernels) != ("cpu", "tuned"):
        return options
    return dataclasses.replace(options, decode_entry=True, verify_passes=layers <= _FEW_LAYERS)


def _trace(step: Step) -> Trace:
    tokens = min(_EXAMPLE_TOKENS, step.context)
    ids = torch.randint(step.vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))
    sizes = {0: Dim("tokens", min=1)}, None, {0: Dim("rows", min=1)}
    traced = export.trace(
        export.export(step, (ids, torch.tensor([0]), torch.arange(tokens)), None, sizes), functional=True
    )
    skip_views(traced.graph)
    traced.signature = dataclasses.replace(traced.signature, stateful=True)  # the KV cache
    return traced


def _stream_weights(traced: Trace, tensors: dict[str, Lazy], progress: Progress) -> None:
    """Has each weight read when it is written out."""
    sizes = {tensor: math.prod(tensor.shape) for tensor in tensors.values()}
    total = sum(sizes.values())

    def load(tensor: Lazy) -> torch.Tensor:
        progress.stage("writing weights", 80)
        progress.advance(20 * sizes.pop(tensor, 0) / total)
        return tensor.load()

    for node, constant in traced.constants.items():
        if constant.name in tensors:
            traced.constants[node] = Constant(constant.name, functools.partial(load, tensors[constant.name]))
