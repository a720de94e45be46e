"""Generating text: the program of one step of a causal language model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.export import Dim

from scaledmm.checkpoints.models.step import Step
from scaledmm.core.options import Options
from scaledmm.errors import InputError
from scaledmm.importer.exporting import export
from scaledmm.importer.graphs.editing import mutates
from scaledmm.importer.graphs.trace import Trace
from scaledmm.runtime.llm import settings

_EXAMPLE_TOKENS = 16
_PREFILL_TOKENS = 16  # what a prompt leaves over goes one token at a time


def trace(step: Step, generation: settings.Settings, fixed: int | None = None) -> Trace:
    """For any number of tokens, or for a `fixed` number, of which one is wanted."""
    count = fixed or max(2, min(_EXAMPLE_TOKENS, step.context))
    ids = torch.randint(generation.vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    chosen = torch.tensor([count - 1]) if fixed else torch.arange(count)
    inputs = ids, torch.arange(count), torch.zeros_like(ids), chosen, torch.full_like(ids, count)
    tokens, wanted = {0: Dim("tokens", min=1)}, {0: Dim("wanted", min=1)}
    sizes = [wanted if name == "wanted" else tokens for name in step.input_names]
    exported = export.export(step, inputs[: len(sizes)], None, None if fixed else sizes)
    traced = export.trace(exported, functional=not any(map(mutates, exported.graph.nodes)))
    traced.generation = generation
    return traced


def fixed_counts(generation: settings.Settings, prefill: int | None, function: str | None) -> dict[str, int]:
    """The tokens of each static function, or of `function` alone."""
    most = min(generation.chunk, generation.context)
    counts = {settings.PREFILL: min(_PREFILL_TOKENS, most) if prefill is None else prefill, settings.DECODE: 1}
    if not 1 <= counts[settings.PREFILL] <= most:
        raise InputError(f"prefill is {prefill}; it must be from 1 to {most}")
    if function not in (None, *counts):
        raise InputError(f"a checkpoint has no function {function!r}; name one of {', '.join(counts)}")
    return {name: count for name, count in counts.items() if function in (None, name)}


def with_decode_entry(options: Options) -> Options:
    """Only tuned kernels leave the positions in their buffer, so that IREE can reuse a command buffer."""
    return dataclasses.replace(options, decode_entry=options.kernels == "tuned" and options.target.backend != "vulkan")


def decode_step(inputs: Sequence[torch.Tensor], context: int) -> list[torch.Tensor]:
    """The inputs of a call that continues this one by one token, or starts again if the context is full."""
    ids, positions, sequences, _, *lengths = (tensor[-1:] for tensor in inputs)
    return [ids, (positions + 1) % context, sequences, torch.tensor([0]), *lengths]
