"""The warning for an op of a file that no test holds to a reference."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from scaledmm.errors import Diagnostic
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import origin
from scaledmm.ir.torch_ops import name_of


def warn_untested(operations: Sequence[mlir.Operation]) -> None:
    """Once for each op, at its first use."""
    first: dict[str, mlir.Operation] = {}
    for operation in operations:
        first.setdefault(name_of(operation), operation)
    for name, operation in first.items():
        cause = f"{name} has no row in scaledmm's table of ops for these arguments, so its results are untested"
        warnings.warn(str(Diagnostic(origin(operation), cause)), stacklevel=1)
