"""What `verify` found, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Literal

from scaledmm.core.tables import aligned


@dataclass(frozen=True)
class Row:
    """One comparison. `error` is the worst element's error as a share of its bound, so above 1 is wrong."""

    kind: str  # an op of the registry, or "operation", "output", "end to end", "original" or "input"
    layer: str  # or the name of an output or an input
    recipe: str  # for a row that is no matmul, what was compared
    shape: tuple[int, ...]  # M, N and K of a matmul
    error: float
    kernel: str = ""
    eager: Literal["PyTorch", "reference", ""] = ""  # which gave a matmul's expected result

    @property
    def ok(self) -> bool:
        return self.error <= 1


@dataclass(frozen=True, repr=False)
class Report:
    target: str
    rows: tuple[Row, ...]
    interpreted: bool = False  # whether the target's code ran in an interpreter, and not on a GPU

    @property
    def ok(self) -> bool:
        """Whether every error is within its bound."""
        return all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [("layer", "recipe", "shape", "kernel", "eager", "error/bound", ""), *map(_cells, self.rows)]
        wrong = sum(not row.ok for row in self.rows)
        verdict = (
            f"differs from eager in {wrong} of {len(self.rows)} rows" if wrong else "equals eager within the bounds"
        )
        where = f"Interpreted for {self.target}, with no GPU" if self.interpreted else f"On {self.target}"
        return "\n".join([*aligned(lines), "", f"{where}, the compiled program {verdict}."])


def as_json(report: Report) -> str:
    """JSON has no infinity, so an unbounded error is null."""
    rows = [
        dataclasses.asdict(row) | {"error": row.error if math.isfinite(row.error) else None, "ok": row.ok}
        for row in report.rows
    ]
    summary = {"ok": report.ok, "target": report.target, "interpreted": report.interpreted}
    return json.dumps(summary | {"rows": rows}, indent=2)


def _cells(row: Row) -> tuple[str, ...]:
    layer = row.layer if row.layer.isprintable() else repr(row.layer)
    error = f"{row.error:.2f}" if row.error < 1000 else f"{row.error:.1e}"
    shape = "x".join(map(str, row.shape))
    return layer or "-", row.recipe, shape, row.kernel, row.eager, error, "" if row.ok else "DIFFERS"
