"""A token's position and sequence, as the cached ops' kernels use them."""

from __future__ import annotations

from scaledmm.ir.types import INDEX
from scaledmm.ir.values import Value


def clamped(given: Value, size: int) -> Value:
    """An index below `size`. The module has checked it, but another thread could change the caller's memory."""
    return given.min(size - 1).max(0).to(INDEX)
