"""From a checkpoint to a trace, and on to a compiled folder, with one weight in memory at a time."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import Dim

from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.files.stored import Lazy
from scaledmm.checkpoints.files.tokenizer import text_files
from scaledmm.checkpoints.models import trial
from scaledmm.checkpoints.models.assembly import Assembly, assemble
from scaledmm.checkpoints.models.step import Step
from scaledmm.checkpoints.progress import Progress
from scaledmm.core import records
from scaledmm.core.fields import Fields
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.exporting import export
from scaledmm.importer.graphs.trace import Constant, Trace
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.llm import settings

_EXAMPLE_TOKENS = 16
_FEW_LAYERS = 4


def trace(folder: Path, choices: Choices) -> Trace:
    """With every weight in memory, so that eager can run it too."""
    assembly = _assembled(folder, choices)
    return _trace(assembly.filled(lambda tensor: tensor.load()), assembly.settings)


def compile(folder: Path, output: Path, options: Options, choices: Choices) -> None:
    assembly = _assembled(folder, choices)
    # Tracing reads no data, and memory that is never written takes no space.
    step = assembly.filled(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
    # Verifying between passes is half of IREE's time, and shows nothing in many equal layers that it does not in a few.
    options = dataclasses.replace(with_decode_entry(options), verify_passes=assembly.layers <= _FEW_LAYERS)
    staging.check_destination(output)
    with Progress() as progress, tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = text_files(folder, Path(scratch))
        files[settings.FILE] = Path(scratch, settings.FILE)
        files[settings.FILE].write_text(json.dumps(records.encode(assembly.settings)))
        progress.stage("tracing", 0)
        traced = _trace(step, assembly.settings)
        _stream_weights(traced, assembly.tensors, progress)
        progress.stage("compiling", 30)
        pipeline.build(pipeline.read(traced, options), options, output, files)


def with_decode_entry(options: Options) -> Options:
    """Only tuned kernels leave the positions in their buffer, so that IREE can reuse a command buffer."""
    return dataclasses.replace(options, decode_entry=options.kernels == "tuned" and options.target.backend != "vulkan")


def decode_step(inputs: Sequence[torch.Tensor], context: int) -> list[torch.Tensor]:
    """The inputs of a call that continues this one by one token, or starts again if the context is full."""
    ids, positions, sequences, _, *lengths = (tensor[-1:] for tensor in inputs)
    return [ids, (positions + 1) % context, sequences, torch.tensor([0]), *lengths]


def _assembled(folder: Path, choices: Choices) -> Assembly:
    trial.refuse_unsupported(Fields.read(folder / "config.json"))
    return assemble(folder, *dataclasses.astuple(choices))


def _trace(step: Step, generation: settings.Settings) -> Trace:
    count = max(2, min(_EXAMPLE_TOKENS, step.context))
    ids = torch.randint(generation.vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    inputs = ids, torch.arange(count), torch.zeros_like(ids), torch.arange(count), torch.full_like(ids, count)
    tokens, wanted = {0: Dim("tokens", min=1)}, {0: Dim("wanted", min=1)}
    sizes = [wanted if name == "wanted" else tokens for name in step.input_names]
    exported = export.export(step, inputs[: len(sizes)], None, sizes)
    traced = export.trace(exported, functional=not any(map(_mutates, exported.graph.nodes)))
    traced.signature = dataclasses.replace(traced.signature, stateful=True)  # the cache
    traced.generation = generation
    return traced


def _mutates(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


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
            traced.constants[node] = Constant(constant.name, functools.partial(load, tensors[constant.name]))
