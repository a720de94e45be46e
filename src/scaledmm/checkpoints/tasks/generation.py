"""Generating text: the program of one step of a causal language model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.export import Dim

from scaledmm.checkpoints.models.step import Step
from scaledmm.core.options import Options
from scaledmm.importer.exporting import export
from scaledmm.importer.graphs.editing import mutates
from scaledmm.importer.graphs.trace import Trace
from scaledmm.runtime.llm import settings

_EXAMPLE_TOKENS = 16


def trace(step: Step, generation: settings.Settings) -> Trace:
    count = max(2, min(_EXAMPLE_TOKENS, step.context))
    ids = torch.randint(generation.vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    inputs = ids, torch.arange(count), torch.zeros_like(ids), torch.arange(count), torch.full_like(ids, count)
    tokens, wanted = {0: Dim("tokens", min=1)}, {0: Dim("wanted", min=1)}
    sizes = [wanted if name == "wanted" else tokens for name in step.input_names]
    exported = export.export(step, inputs[: len(sizes)], None, sizes)
    traced = export.trace(exported, functional=not any(map(mutates, exported.graph.nodes)))
    traced.generation = generation
    return traced


def with_decode_entry(options: Options) -> Options:
    """Only tuned kernels leave the positions in their buffer, so that IREE can reuse a command buffer."""
    return dataclasses.replace(options, decode_entry=options.kernels == "tuned" and options.target.backend != "vulkan")


def decode_step(inputs: Sequence[torch.Tensor], context: int) -> list[torch.Tensor]:
    """The inputs of a call that continues this one by one token, or starts again if the context is full."""
    ids, positions, sequences, _, *lengths = (tensor[-1:] for tensor in inputs)
    return [ids, (positions + 1) % context, sequences, torch.tensor([0]), *lengths]
