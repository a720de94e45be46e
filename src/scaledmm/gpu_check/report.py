"""The GPU check's report, and its verdict."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from scaledmm.core import records
from scaledmm.core.tuning import Table, Tuned
from scaledmm.gpu_check.plans import Check

NOT_RUN, WRONG, FAILED, NO_TIME = "-", "WRONG", "FAILED", "NO TIME LEFT"
RESULTS, ACCUMULATOR, TIMES, TILES = "Results", "The FP8 accumulator", "Times", "Tiles"
INCOMPLETE = 5  # the exit status
_OF_TIMES = ("check", "kernel", "error", "kernels, us", "whole call, us", "speed-up of ours")
_COLUMNS = {
    RESULTS: ("check", "case", "error"),
    ACCUMULATOR: ("check", "K", "fast accumulation", "terms", "stated", "measured", "PyTorch's"),
    TIMES: _OF_TIMES,
    TILES: _OF_TIMES[:-1],
}
_METHOD = """\
An error is a share of its limit, so above 1 is wrong. The accumulator's is a share of the sum of the terms' magnitudes.
"Kernels" is the time that the device records for a call's kernels, and "whole call" the time between two events around
it, or for one token. A speed-up compares the first of these that both rows have. `-` is what does not run."""


class Report:
    """The file is written again after each row, so that a crash loses nothing."""

    def __init__(self, path: Path, title: str) -> None:
        self._path, self._title = path, title
        self._rows: list[tuple[Check, list[str]]] = []
        self._verdicts: list[str] = []
        print(title, flush=True)
        self._write()

    def add(self, check: Check, cells: Sequence[object]) -> None:
        self._rows.append((check, texts := [str(cell).replace("|", "/") for cell in cells]))
        print(f"{check.title}: {' | '.join(filter(None, texts))}", flush=True)
        self._write()

    def end_part(self, part: str, seconds: float) -> None:
        wrong, failed, late = (self._count(mark, part) for mark in (WRONG, FAILED, NO_TIME))
        verdict = "FAILS" if wrong or failed else "is incomplete" if late else "passes"
        counts = f"{wrong} wrong, {failed} failed, {late} not run for lack of time"
        self._verdicts.append(f"The part {part} {verdict} after {seconds:.0f} s: {counts}.")
        print(self._verdicts[-1], flush=True)
        self._write()

    @property
    def status(self) -> int:
        return 1 if self._count(WRONG) or self._count(FAILED) else INCOMPLETE if self._count(NO_TIME) else 0

    def write_tuning(self, path: Path) -> None:
        """The fastest tile for each shape, among those that were right. The kernels' time counts if there is one."""
        best: dict[tuple[object, ...], tuple[float, Tuned]] = {}
        for check, cells in self._rows:
            times = [float(cell) for cell in cells[2:4] if cell != NOT_RUN] if check.tuned else []
            if check.tuned and times and WRONG not in cells[1]:
                shape = check.tuned.recipe, check.tuned.m, check.tuned.n, check.tuned.k
                if shape not in best or times[0] < best[shape][0]:
                    best[shape] = times[0], check.tuned
        if best:
            path.write_text(json.dumps(records.encode(Table(tuple(row for _, row in best.values()))), indent=1))
            print(f"The fastest tiles are in {path}, for `scaledmm compile --tuning`.")

    def _count(self, mark: str, part: str | None = None) -> int:
        return sum(part in (None, check.part) and any(mark in cell for cell in cells) for check, cells in self._rows)

    def _write(self) -> None:
        lines = [f"# {self._title}", "", *(f"- {verdict}" for verdict in self._verdicts), "", _METHOD]
        for table, columns in _COLUMNS.items():
            if rows := [[check.title, *cells][: len(columns)] for check, cells in self._rows if check.table == table]:
                lines += ["", f"## {table}", ""]
                lines += [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)]
        self._path.write_text("\n".join([*lines, ""]), encoding="utf-8")
