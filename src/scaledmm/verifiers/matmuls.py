"""The verifier of the scaled matmul, in both of its spellings."""

from __future__ import annotations

from scaledmm.importer.dialect.call_sites import V1, V2, Site, read_sites
from scaledmm.ir.program import Program, origin
from scaledmm.verifiers.findings import Finding
from scaledmm.verifiers.verdicts import judge


def examine(program: Program) -> list[Finding[Site]]:
    return [Finding(op, site, judge(origin(op), site)) for op, site in read_sites(program, V1, V2)]
