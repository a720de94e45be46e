"""What a back end offers the pipeline: a tuned kernel for a description, or the reason that it has none."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scaledmm.core.signature import FEW_ROWS
from scaledmm.core.weights import Array
from scaledmm.ir.bindings import mlir
from scaledmm.ir.values import Value
from scaledmm.ops.description import Argument


@dataclass(frozen=True)
class Packing:
    """How a kernel wants a constant B. The bytes replace the argument B, and B_SCALE is dropped."""

    name: str  # two kernels with equal names here share one packed copy of a weight
    nbytes: int
    pack: Callable[[Array, Array | None], Array]  # B and B_SCALE, shaped as in Matmul.arguments, to flat uint8
    # The first byte of a row's stored element, and of its scale for a block. None if `pack` does not keep their bits.
    element_at: Callable[[Value, Value], Value] | None = None
    scale_at: Callable[[Value, Value], Value] | None = None
    # Where it recodes the elements: a row's stored byte, made again from the packed tensor.
    restored: Callable[[Value, Value, Value], Value] | None = None


class Rows(enum.Enum):
    """How many rows the calls of a function are expected to have. Kernels must be right for any number."""

    ONE = enum.auto()
    FEW = enum.auto()
    MANY = enum.auto()

    def given(self, count: object) -> Rows:
        """A static count overrules what is expected."""
        if not isinstance(count, int):
            return self
        return Rows.ONE if count == 1 else Rows.FEW if count <= FEW_ROWS else Rows.MANY


@dataclass(frozen=True)
class Site:
    """One use of an op, for a kernel that is built in its place."""

    operation: mlir.Operation
    rows: Rows
    last: bool  # whether no use of this op follows in its function
    built: dict[Any, Any]  # what the kernels at earlier sites have left for later ones


@dataclass(frozen=True)
class Inline:
    """A kernel that is built at each use and not as a function, so that it can take in the operations before it."""

    build: Callable[[Site, Mapping[Any, Value]], list[Value]]
    takes_in: bool = True  # whether it does so
    for_few_rows: bool = True  # whether it has another form for few rows


@dataclass(frozen=True)
class Kernel:
    """`build(symbol, arguments)` emits the body of the function `symbol`, and returns the op's result.

    Arguments and result are builtin tensors of storage types, and their sizes have been checked. Whatever else
    the kernel defines goes at module level, under names that start with `symbol`. Each tensor of `state` is one more
    argument, and its new value follows the result.
    """

    name: str  # as `inspect` and `verify` show it
    build: Callable[[str, Mapping[Any, Value]], list[Value]] | Inline
    packing: Packing | None = None
    state: Mapping[str, Argument] = field(default_factory=dict)  # the layout of each of the op's caches, in order
    sum_error: float = 0.0  # what a narrow accumulator may lose, as a share of the terms' magnitudes
    wide_indices: bool = False  # whether, on a GPU, it reaches past 2^31 elements


@dataclass(frozen=True)
class NoKernel:
    reason: str


def kernel_name(purpose: str, *facts: object) -> str:
    """Launches of one name share one kernel, so `facts` must hold all that its code depends on."""
    return f"{purpose}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
