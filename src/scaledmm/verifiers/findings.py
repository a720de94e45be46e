"""The verdict on a call, with the operation that it is on, and the errors that such verdicts raise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from scaledmm.errors import Diagnostic, InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.ops.matmul import Matmul

Verdict = Literal["valid", "unsupported", "invalid"]
_Site = TypeVar("_Site")
_ERRORS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


@dataclass(frozen=True)
class Call:
    """One matmul of a program. A size is None if it is dynamic; text is empty if the call does not tell."""

    layer: str
    file: str
    line: int
    recipe: str
    m: int | None
    n: int | None
    k: int | None  # in values: twice the stored size for FP4
    layout: str  # of the block scales
    verdict: Verdict
    reason: str  # why it is not valid: one line for each fault


def valid_call(origin: Origin, matmul: Matmul) -> Call:
    return Call(origin.layer, origin.file, origin.line, **matmul.summary(), verdict="valid", reason="")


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
