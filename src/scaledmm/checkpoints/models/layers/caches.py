"""What the modules that keep a cache share, and how much of it a model gets."""

from __future__ import annotations

import abc
import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scaledmm.errors import InputError
from scaledmm.ops.cached import MOST_TOKENS
from scaledmm.quantisation.lazy import Lazy

# The defaults keep within these.
_LARGEST_CACHE = 4 << 30  # in bytes
_LONGEST_CONTEXT = 1 << 17
_MOST_ROWS = 8


@dataclass(frozen=True)
class Places:
    """Where a call's tokens belong. It reaches each layer as the keyword `places` of the model's forward."""

    positions: Tensor
    sequences: Tensor
    context: int


class Cache(torch.nn.Module, abc.ABC):
    """Its state becomes its buffers."""

    @abc.abstractmethod
    def state(self, rows: int, context: int) -> dict[str, Lazy]: ...

    @abc.abstractmethod
    def rewind(self, context: int) -> int:
        """As `ops.cached.Cached.rewind`."""

    def most_tokens(self, context: int) -> int:
        """In one step."""
        return MOST_TOKENS


def adopt(module: torch.nn.Module, original: torch.nn.Module, but: str = "") -> None:
    """Gives a module that takes the place of `original` its layers and parameters, under their names."""
    for name, part in (*original.named_children(), *original.named_parameters(recurse=False)):
        if name != but:
            setattr(module, name, part)


def unwritten(dtype: torch.dtype, *shape: int) -> Lazy:
    return Lazy(dtype, shape, functools.partial(torch.empty, shape, dtype=dtype))


def capacity(caches: Sequence[Cache], longest: int, rows: int | None, context: int | None) -> tuple[int, int]:
    """The rows and the context. `longest` is the model's own context."""

    def size(rows: int, context: int) -> int:
        tensors = [tensor for cache in caches for tensor in cache.state(rows, context).values()]
        return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)

    if context is None:
        contexts = range(1, min(longest, _LONGEST_CONTEXT) + 1)
        context = bisect.bisect(contexts, _LARGEST_CACHE, key=functools.partial(size, rows or 1))
        if not context:
            raise InputError(f"{rows or 1} rows need more than {_LARGEST_CACHE >> 30} GiB of cache; give context too")
    elif context > longest:
        raise InputError(f"context is {context}, past the model's own {longest} tokens; give at most that")
    return rows or min(max(_LARGEST_CACHE // size(1, context), 1), _MOST_ROWS), context
