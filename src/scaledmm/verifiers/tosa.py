"""Reads TOSA that other tools wrote."""

from __future__ import annotations

from scaledmm.ir.program import Program


def describe_tosa_calls(program: Program) -> None:
    pass
