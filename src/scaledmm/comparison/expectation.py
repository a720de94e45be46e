"""What the reference of an op in the registry tells `verify` about one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.fx import Node


@dataclass(frozen=True)
class Expectation:
    sizes: Mapping[str, int]  # named as in the summary of the op's description
    source: Literal["PyTorch", "reference"]
    errors: Callable[[Tensor, float], Tensor]  # of a result, as shares of the bound, given its kernel's `sum_error`
    like: Tensor | None = None  # eager's result, if it may not be contiguous


Reference = Callable[[Node, Sequence[Any], Mapping[str, Any], str], Expectation]  # the last is `v1_scales`
