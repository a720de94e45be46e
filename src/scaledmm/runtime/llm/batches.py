"""Batches of token ids as a caller gives and gets them: in torch or NumPy, padded, or through a streamer."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime import host


def array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given.cpu() if host.is_torch(given) else given)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{name} must be integers of shape [batch, tokens], with rows of one length") from None


def unpadded(rows: Array, attention_mask: Any) -> list[Array]:
    mask = array("attention_mask", attention_mask) != 0
    if mask.shape != rows.shape or not mask.any(1).all():
        raise InputError("attention_mask must have the shape of input_ids, and keep a token in each row")
    return [row[kept] for row, kept in zip(rows, mask, strict=True)]


def like(given: Any, result: Array) -> Any:
    return sys.modules["torch"].from_numpy(result).to(given.device) if host.is_torch(given) else result


def padded(rows: Sequence[Sequence[float]], filler: float, dtype: type[np.generic]) -> Array:
    longest = max(map(len, rows))
    return np.array([[*row, *[filler] * (longest - len(row))] for row in rows], dtype)


@contextlib.contextmanager
def streaming(streamer: Any, given: Any, rows: Array) -> Iterator[Callable[[int], None]]:
    """Gives a function that sends a token. The streamer is ended even after an error, or its reader would hang."""
    if streamer is None:
        yield lambda _: None
        return
    if not all(hasattr(streamer, name) for name in ("put", "end")):
        raise InputError(f"streamer is {streamer!r:.80}; it must have put and end, as transformers' streamers do")
    try:
        if len(rows) != 1:
            raise InputError(f"a streamer takes one prompt, not {len(rows)}")
        streamer.put(like(given, rows))
        yield lambda token: streamer.put(like(given, np.array([token])))
    finally:
        streamer.end()
