"""Gives a cached op the caches that it names, laid out as its kernel wants. They stay in the runtime."""

from __future__ import annotations

from scaledmm.ir import dialect
from scaledmm.ir.globals import Global
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.lowering.binding.uses import Binding


def bind(binding: Binding) -> Value:
    layouts = zip(dialect.caches_of(binding.site.operation), binding.choice.kernel.state.items(), strict=True)
    caches = {role: Global(f"scaledmm_cache_{name}", tensor(x.shape, x.dtype)) for name, (role, x) in layouts}
    arguments = {name: to_builtin(value) for name, value in binding.given.items()}
    result, *updated = binding.call(arguments | {name: cache.load() for name, cache in caches.items()})
    for cache, value in zip(caches.values(), updated, strict=True):
        cache.store(value)
    return result
