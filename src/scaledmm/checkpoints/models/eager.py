"""Runs an assembled checkpoint in eager PyTorch, step by step, as a compiled one runs."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from scaledmm.checkpoints.models.assembly import Assembly
from scaledmm.core.weights import Array
from scaledmm.reference.emulation import emulate
from scaledmm.runtime.llm.scheduler import Scheduler


def scheduler(assembly: Assembly) -> Scheduler:
    step = assembly.filled(lambda tensor: tensor.load())

    def run(inputs: Mapping[str, Array]) -> Array:
        with emulate():
            logits: Array = step(**{name: torch.from_numpy(inputs[name]) for name in step.input_names}).numpy()
        return logits

    return Scheduler(run, assembly.settings)
