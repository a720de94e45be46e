"""The rounding methods. Each is one module of this package, with a function `rounded`, and needs no other entry."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from scaledmm.quantisation.conversions import Conversion
    from scaledmm.quantisation.statistics import Statistics
    from scaledmm.quantisation.weights import QuantisedWeight

    Method = Callable[[Tensor, Conversion, Statistics | None], QuantisedWeight]


def method(name: str) -> Method:
    found: Method = pkgutil.resolve_name(f"{__name__}.{name}:rounded")
    return found
