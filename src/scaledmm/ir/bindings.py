"""The one import of the MLIR bindings.

All IR is built with torch-mlir's MLIR. IREE's own dialects are unregistered here, and IREE, which is another
build of MLIR, gets the result as generic text in a child process.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from torch_mlir import ir as mlir
from torch_mlir._mlir_libs._torchMlir import register_dialect  # `dialects.torch` has it too, and is slow to import
from torch_mlir.passmanager import PassManager

from scaledmm import patches

__all__ = ["mlir", "new_context", "remembered", "run_passes", "within"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RESULTS = ContextVar[dict[object, Any] | None]("results", default=None)


def new_context() -> mlir.Context:
    context = mlir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)
    register_dialect(context)
    context.load_all_available_dialects()
    with within(context):
        # The torch_c dialect loads only once a pass that depends on it has run.
        run_passes(mlir.Module.create(), "torch-func-backend-type-conversion")
    return context


@contextlib.contextmanager
def within(context: mlir.Context) -> Iterator[None]:
    """Makes `context` the one that types, attributes and operations are built in."""
    outer = _RESULTS.set({})
    try:
        with context, mlir.Location.unknown(), patches.dialect_modules_unsought():
            yield
    finally:
        _RESULTS.reset(outer)


def remembered(function: _Function) -> _Function:
    """For a pure function of types. Its results last for one block of `within`, so they keep no context alive."""

    @functools.wraps(function)
    def call(*arguments: object) -> Any:
        if (results := _RESULTS.get()) is None:
            return function(*arguments)
        try:
            return results[function, arguments]
        except KeyError:
            return results.setdefault((function, arguments), function(*arguments))

    return cast("_Function", call)


def run_passes(module: mlir.Module, *passes: str) -> None:
    """Runs upstream passes. Write a function pass as `func.func(name)`: a bare one aborts the process."""
    PassManager.parse(f"builtin.module({','.join(passes)})", module.context).run(module.operation)
