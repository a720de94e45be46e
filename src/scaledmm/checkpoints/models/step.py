"""The module that is exported: one step of a language model, on any tokens of any of its sequences."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from scaledmm.checkpoints.models.layers import rotation
from scaledmm.checkpoints.models.layers.caches import Places


class Step(torch.nn.Module):
    """Runs the model's own forward. Its layers keep their names, since it holds the model's parts and not the model."""

    def __init__(self, model: Any, context: int, switch: int | None, fused_rotation: bool) -> None:
        super().__init__()
        for name, part in model.named_children():
            self.add_module(name, part)
        self.run, self.head = model.forward, model.get_output_embeddings
        self.rotating = (lambda: rotation.deferred(model)) if fused_rotation else contextlib.nullcontext
        self.context, self.switch = context, switch
        self.input_names = ["input_ids", "positions", "sequences", "wanted", *["lengths"] * (switch is not None)]

    def forward(
        self, input_ids: Tensor, positions: Tensor, sequences: Tensor, wanted: Tensor, lengths: Tensor | None = None
    ) -> Tensor:
        """The logits of the tokens at the indices `wanted`. Only a rotation with a switch needs each text's length."""
        rows = (
            positions if lengths is None or self.switch is None else positions + (lengths > self.switch) * self.switch
        )
        choose = self.head().register_forward_pre_hook(lambda _, given: given[0].index_select(-2, wanted))
        with choose, self.rotating(), self._angles_at(rows):
            logits: Tensor = self.run(
                input_ids=input_ids.unsqueeze(0),
                position_ids=positions.unsqueeze(0),
                use_cache=False,
                return_dict=True,
                places=Places(positions, sequences, self.context),
            ).logits
        return logits.squeeze(0).float()

    @contextlib.contextmanager
    def _angles_at(self, rows: Tensor) -> Iterator[None]:
        tables: list[Any] = [module for module in self.modules() if isinstance(module, rotation.Angles)]
        for angles in tables:
            angles.rows = rows
        try:
            yield
        finally:
            for angles in tables:
                angles.rows = None
