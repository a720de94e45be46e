"""The verdicts on all the calls of a program, from the verifier of each op in the registry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from scaledmm.errors import Diagnostic, InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ops import registry
from scaledmm.verifiers.verdicts import Call, Verdict

_Site = TypeVar("_Site")
_ERRORS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


@dataclass(frozen=True)
class Finding(Generic[_Site]):
    operation: mlir.Operation
    site: _Site  # the call's arguments, as its op's verifier has read them
    call: Call


def examine(program: Program) -> list[Finding[Any]]:
    """Judges every call, in program order, and raises nothing."""
    found = {finding.operation: finding for op in registry.OPS if op.verifier for finding in op.verifier(program)}
    return [found[operation] for operation in program.operations() if operation in found]


def verify(program: Program) -> list[Call]:
    """Raises InvalidProgramError with every fault of every call. An unsupported call is returned with its reason."""
    findings = examine(program)
    _refuse(findings, "invalid")
    return [finding.call for finding in findings]


def require_valid(findings: Sequence[Finding[Any]]) -> None:
    _refuse(findings, "invalid")
    _refuse(findings, "unsupported")


def _refuse(findings: Sequence[Finding[Any]], verdict: Verdict) -> None:
    calls = [finding.call for finding in findings if finding.call.verdict == verdict]
    faults = [Diagnostic(Origin(c.layer, c.file, c.line), line) for c in calls for line in c.reason.splitlines()]
    if faults:
        raise _ERRORS[verdict](*faults)
