"""Rewrites of the FX graph for operations that torch-mlir cannot import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scaledmm.importer.trace import Trace

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def rewrite(trace: Trace) -> None:
    """Runs after the quantisers are fused."""
