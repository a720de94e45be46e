"""Rotary positions as tables, which transformers' own module fills. A compiled sine of a large angle is less exact."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scaledmm import patches
from scaledmm.checkpoints.models import configs
from scaledmm.quantisation.lazy import Lazy


class Unrotated(NamedTuple):
    """Queries or keys on their way to an attention that rotates them."""

    heads: Tensor
    cos: Tensor
    sin: Tensor


def deferred(model: Any) -> contextlib.AbstractContextManager[None]:
    """While the model runs, its rotation only passes the angles on to our attention."""
    return patches.rotation_replaced(model, lambda q, k, *angles: (Unrotated(q, *angles), Unrotated(k, *angles)))


def is_rotary(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


def switch_of(parsed: Any, context: int) -> int | None:
    """LongRoPE rotates every token of a text that is longer than this by other angles."""
    lengths = (p["original_max_position_embeddings"] for p in configs.rotations(parsed) if p["rope_type"] == "longrope")
    return next((length for length in lengths if length < context), None)


class Angles(torch.nn.Module):
    """Takes the place of a rotary embedding. With a switch, the rows of long texts follow those of short ones."""

    def __init__(self, rotary: Any, dtype: torch.dtype, context: int, switch: int | None, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.rows: Any = None  # during a step, each token's row
        original, example = type(rotary)(rotary.config), torch.empty(0, dtype=dtype)
        lengths = [context] if switch is None else [switch, context]

        def angles(kind: tuple[str, ...], lengths: list[int], which: int) -> Tensor:
            found = (original(example, torch.arange(length)[None], *kind) for length in lengths)
            return torch.cat(
                [(each if isinstance(each, tuple) else (each.real, each.imag))[which][0] for each in found]
            )

        def table(kind: tuple[str, ...], which: int) -> Lazy:
            first = angles(kind, [1], which)
            return Lazy(first.dtype, (sum(lengths), first.shape[1]), functools.partial(angles, kind, lengths, which))

        kinds = [(kind,) for kind in rotary.rope_type] if isinstance(rotary.rope_type, dict) else [()]
        names = enumerate(("cos", "sin"))
        self.tables = {"_".join((*kind, name)): table(kind, which) for which, name in names for kind in kinds}

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, ...]:
        tables = (self.get_buffer(f"{layer_type}_{name}" if layer_type else name) for name in ("cos", "sin"))
        return tuple(table if self.fused else table.index_select(0, self.rows).unsqueeze(0) for table in tables)
