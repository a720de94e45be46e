"""A function of scaledmm that a table names without importing it."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LazyFunction:
    """Its module, which may need torch or MLIR, is imported on the first call."""

    path: str  # `module:name`, below the package

    def resolve(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(f"scaledmm.{self.path}")
        return function

    def __call__(self, *args: Any) -> Any:
        return self.resolve()(*args)
