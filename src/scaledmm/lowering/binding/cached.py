"""Gives each use of a cached op its own cache, which stays in the runtime."""

from __future__ import annotations

from scaledmm.ir.globals import Global
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.lowering.binding.uses import Binding


def bind(binding: Binding) -> Value:
    caches = {
        name: Global(f"scaledmm_{name}_{binding.number}", tensor(cache.shape, cache.dtype))
        for name, cache in binding.choice.kernel.state.items()
    }
    arguments = {name: to_builtin(value) for name, value in binding.given.items()}
    result, *updated = binding.call(arguments | {name: cache.load() for name, cache in caches.items()})
    for cache, value in zip(caches.values(), updated, strict=True):
        cache.store(value)
    return result
