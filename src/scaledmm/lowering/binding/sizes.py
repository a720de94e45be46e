"""Checks, on each call, of the sizes that a verifier could not know."""

from __future__ import annotations

from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir import control
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value, as_value


def require_size(found: Size, needed: Size, where: Origin, fault: str) -> None:
    if isinstance(found, Value) or isinstance(needed, Value):
        control.require(as_value(found).eq(needed), str(Diagnostic(where, fault)))
