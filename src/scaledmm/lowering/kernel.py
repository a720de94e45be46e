"""What a back end offers the pipeline: a tuned kernel for a description, or the reason that it has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scaledmm.description import Role
from scaledmm.ir.values import Value
from scaledmm.weights import Array


@dataclass(frozen=True)
class Packing:
    """How a kernel wants a constant B. The bytes replace the argument B, and B_SCALE is dropped."""

    name: str  # two kernels with equal names here share one packed copy of a weight
    nbytes: int
    pack: Callable[[Array, Array | None], Array]  # B and B_SCALE, shaped as in Matmul.arguments, to flat uint8


@dataclass(frozen=True)
class Kernel:
    """`build(symbol, arguments)` emits the body of the function `symbol`, and returns the [M, N] result.

    Arguments and result are builtin tensors of storage types, and their sizes have been checked. Whatever else
    the kernel defines goes at module level, under names that start with `symbol`.
    """

    name: str  # as `inspect` and `verify` show it
    build: Callable[[str, Mapping[Role, Value]], Value]
    packing: Packing | None = None


@dataclass(frozen=True)
class NoKernel:
    reason: str
