"""PyTorch's rules for each call, and the diagnostics of those that break them. Nothing here changes a program."""

from __future__ import annotations

from typing import Any

from scaledmm.ir.program import Program
from scaledmm.verifiers import grouped_matmuls, matmuls
from scaledmm.verifiers.findings import Call, Finding, refuse, require_valid

__all__ = ["Call", "examine", "require_valid", "verify"]


def examine(program: Program) -> list[Finding[Any]]:
    """Judges every call, in program order, and raises nothing."""
    findings: list[Finding[Any]] = [*matmuls.examine(program), *grouped_matmuls.examine(program)]
    found = {finding.operation: finding for finding in findings}
    return [found[operation] for operation in program.operations() if operation in found]


def verify(program: Program) -> list[Call]:
    """Raises InvalidProgramError with every fault of every call. An unsupported call is returned with its reason."""
    findings = examine(program)
    refuse(findings, "invalid")
    return [finding.call for finding in findings]
