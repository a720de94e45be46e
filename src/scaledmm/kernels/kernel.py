"""What a back end offers the pipeline: a tuned kernel for a description, or the reason that it has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scaledmm.core.weights import Array
from scaledmm.ir.values import Value
from scaledmm.ops.description import Argument


@dataclass(frozen=True)
class Packing:
    """How a kernel wants a constant B. The bytes replace the argument B, and B_SCALE is dropped."""

    name: str  # two kernels with equal names here share one packed copy of a weight
    nbytes: int
    pack: Callable[[Array, Array | None], Array]  # B and B_SCALE, shaped as in Matmul.arguments, to flat uint8


@dataclass(frozen=True)
class Kernel:
    """`build(symbol, arguments)` emits the body of the function `symbol`, and returns the op's result.

    Arguments and result are builtin tensors of storage types, and their sizes have been checked. Whatever else
    the kernel defines goes at module level, under names that start with `symbol`. Each tensor of `state` is one more
    argument, and its new value follows the result.
    """

    name: str  # as `inspect` and `verify` show it
    build: Callable[[str, Mapping[Any, Value]], list[Value]]
    packing: Packing | None = None
    state: Mapping[str, Argument] = field(default_factory=dict)  # what the runtime keeps for each use, between calls
    sum_error: float = 0.0  # what a narrow accumulator may lose, as a share of the terms' magnitudes


@dataclass(frozen=True)
class NoKernel:
    reason: str
