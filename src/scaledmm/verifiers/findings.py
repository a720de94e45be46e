"""A verdict with the operation that it is on, and the errors that such verdicts raise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from scaledmm.errors import Diagnostic, InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.verifiers.verdicts import Call, Verdict

_Site = TypeVar("_Site")
_ERRORS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


@dataclass(frozen=True)
class Finding(Generic[_Site]):
    operation: mlir.Operation
    site: _Site  # the call's arguments, as its op's verifier has read them
    call: Call


def require_valid(findings: Sequence[Finding[Any]]) -> None:
    refuse(findings, "invalid")
    refuse(findings, "unsupported")


def refuse(findings: Sequence[Finding[Any]], verdict: Verdict) -> None:
    calls = [finding.call for finding in findings if finding.call.verdict == verdict]
    faults = [Diagnostic(Origin(c.layer, c.file, c.line), line) for c in calls for line in c.reason.splitlines()]
    if faults:
        raise _ERRORS[verdict](*faults)
