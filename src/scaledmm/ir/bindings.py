"""The one import of the MLIR bindings.

All IR is built with torch-mlir's MLIR. IREE's own dialects are unregistered here, and IREE, which is another
build of MLIR, gets the result as generic text in a child process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch_mlir import ir as mlir
from torch_mlir._mlir_libs._torchMlir import register_dialect  # `dialects.torch` has it too, and is slow to import
from torch_mlir.passmanager import PassManager

from scaledmm import patches

__all__ = ["mlir", "new_context", "run_passes", "within"]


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
    with context, mlir.Location.unknown(), patches.dialect_modules_unsought():
        yield


def run_passes(module: mlir.Module, *passes: str) -> None:
    """Runs upstream passes. Write a function pass as `func.func(name)`: a bare one aborts the process."""
    PassManager.parse(f"builtin.module({','.join(passes)})", module.context).run(module.operation)
