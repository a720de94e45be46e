"""Puts off Python's full collections of garbage, each of which visits all of torch and transformers."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def full_collections_deferred() -> Iterator[None]:
    """Young objects are still collected. Of blocks that overlap, in any threads, the first restores the setting."""
    *young, oldest = gc.get_threshold()
    gc.set_threshold(young[0], young[1], _NEVER)
    try:
        yield
    finally:
        if oldest != _NEVER:
            gc.set_threshold(young[0], young[1], oldest)
