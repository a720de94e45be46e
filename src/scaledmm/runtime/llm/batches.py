"""Batches of token ids as a caller gives and gets them: in torch or NumPy, padded, or through a streamer."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime import host
from scaledmm.runtime.llm.generation import Generation


def array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given.cpu() if host.is_torch(given) else given)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{name} must be integers of shape [batch, tokens], with rows of one length") from None


def token_ids(given: Any) -> Array:
    rows = array("input_ids", given)
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "iu":
        found = f"{rows.dtype} {list(rows.shape)}"
        raise InputError(f"input_ids must be integers of shape [batch, tokens], and not empty; it is {found}")
    return rows.astype(np.int64)


def pad_token(given: int | None, own: int | None, stop_tokens: Sequence[int]) -> int | None:
    if given is not None and not isinstance(given, (int, np.integer)):
        raise InputError(f"pad_token_id is {given!r}; it must be an integer")
    return next((token for token in (given, own, *stop_tokens) if token is not None), None)


def unpadded(rows: Array, attention_mask: Any, pad: int | None, stop_tokens: Sequence[int]) -> list[Array]:
    mask = _inferred_mask(rows, pad, stop_tokens) if attention_mask is None else array("attention_mask", attention_mask)
    if mask.shape != rows.shape or not mask.any(1).all():
        raise InputError("attention_mask must have the shape of input_ids, and keep a token in each row")
    return [row[kept != 0] for row, kept in zip(rows, mask, strict=True)]


def _inferred_mask(rows: Array, pad: int | None, stop_tokens: Sequence[int]) -> Array:
    is_text: Array = rows != pad
    if pad not in stop_tokens:
        return is_text | ~is_text.any(1, keepdims=True)
    # A stop token may be text, but the same number of them around each prompt is no padding.
    if any(np.ptp(ends.argmax(1)) for ends in (is_text, is_text[:, ::-1])):
        raise InputError(
            f"the prompts look padded with the token {pad}, but that is also a stop token, which may be text; pass "
            "attention_mask"
        )
    return np.ones_like(is_text)


def like(given: Any, result: Array) -> Any:
    return sys.modules["torch"].from_numpy(result).to(given.device) if host.is_torch(given) else result


def with_hooks_like(given: Any, generation: Generation) -> Generation:
    """As in transformers, a hook takes and gives a batch. It is one row, of the same library as `given`."""

    def call(hook: Callable[[Any, Any], Any], text: Array, scores: Array) -> Array:
        result = hook(like(given, text[None].copy()), like(given, scores[None]))
        if getattr(result, "shape", None) != (1, len(scores)):
            raise InputError(
                f"a logits_processor must return scores of the shape that it was given, [1, {len(scores)}]"
            )
        return np.array(result.detach().float().cpu().numpy() if host.is_torch(result) else result, np.float32)[0]

    hooks = tuple(functools.partial(call, hook) for hook in generation.processors.logits_processor)
    return replace(generation, processors=replace(generation.processors, logits_processor=hooks))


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
