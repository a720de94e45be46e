"""Texts of about one length go through the model together, padded on the right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime.texts.settings import IDS, MASK, POOLED, TYPES
from scaledmm.runtime.texts.tokens import Tokens


@dataclass(frozen=True)
class Limits:
    tokens: int  # of one call, with its padding. A longer text goes alone
    padding: int  # of one call: about the tokens that cost as much as another call


# A CPU is fastest while a call's activations stay in its cache, and a GPU on large calls.
ON_A_CPU, ON_A_GPU = Limits(1024, 32), Limits(16384, 2048)


def by_length(lengths: Sequence[int], limits: Limits) -> Iterator[list[int]]:
    """The indices of each batch, the longest text first."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            width = lengths[batch[0]]
            padding += width - lengths[index]
            if padding > limits.padding or (len(batch) + 1) * width > limits.tokens:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch


def padded(texts: Sequence[Tokens], pad_token: int) -> dict[str, Array]:
    """Every input that a module may have."""
    shape = len(texts), max(len(text.ids) for text in texts)
    found = {name: np.full(shape, pad_token if name == IDS else 0, np.int64) for name in (IDS, MASK, TYPES, POOLED)}
    for row, (ids, types, unpooled) in enumerate(texts):
        found[IDS][row, : len(ids)] = ids
        found[TYPES][row, : len(types)] = types
        found[MASK][row, : len(ids)] = found[POOLED][row, unpooled : len(ids)] = 1
    return found
