"""Runs an unpacked bundle's checks, and writes the report. The exit status is 1 if one is wrong or fails."""

import argparse
import importlib
import json
import multiprocessing
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from common import NOT_RUN, WRONG

import scaledmm
from scaledmm.targets import gpu

FAILED, SKIPPED = "FAILED", "NO TIME LEFT"
PART_SECONDS = {"correctness": 110, "speed": 520, "tiles": 520}
_TIMES = ("call", "kernel", "error", "kernels, us", "whole call, us")
TABLES = {
    "Every recipe": ("recipe", "M x N x K", "kernel", "error"),
    "Calls": ("check", "case", "error"),
    "The FP8 accumulator": ("check", "K", "fast accumulation", "terms", "stated", "measured", "PyTorch's"),
    "Generation": ("checkpoint", "tokens a second"),
    "Matmuls": _TIMES,
    "Tiles": _TIMES,
}
METHOD = """
An error is a share of the documented bound, so above 1 is wrong. The accumulator's is a share of the sum of the terms'
magnitudes. "Kernels" is the time that the device records for a call's kernels, and "whole call" the time between two
events around it. `-` marks what does not run here."""


def _work(checks: Sequence[dict], pipe: Connection) -> None:
    """Sends each row, and None after each check. It ends at an error, as a kernel's fault spoils the GPU's context."""
    try:
        for check in checks:
            module, name = check["function"].split(".")
            for row in getattr(importlib.import_module(module), name)(**check["arguments"]):
                pipe.send(list(row))
            pipe.send(None)
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def results(checks: Sequence[dict], seconds: float) -> Iterator[tuple[dict, list]]:
    """Each check's rows. They run in a child, and after a crash, an error or a hang a new child takes the rest."""
    left, deadline = deque(checks), time.monotonic() + seconds
    while left and time.monotonic() < deadline:
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=_work, args=(list(left), theirs))
        child.start()
        theirs.close()
        while left:
            message = _next_message(ours, child, seconds / 4, deadline)
            if isinstance(message, str):
                yield left.popleft(), [message if message == SKIPPED else f"{FAILED}: {message}"]
                break
            if message is None:
                left.popleft()
            else:
                yield left[0], message
        child.kill()
        child.join()
    yield from ((check, [SKIPPED]) for check in left)


def _next_message(pipe: Connection, child: multiprocessing.Process, patience: float, deadline: float) -> object:
    if not pipe.poll(max(0, min(patience, deadline - time.monotonic()))):
        return SKIPPED if time.monotonic() >= deadline else f"no answer in {patience:.0f} s"
    try:
        return pipe.recv()
    except EOFError:
        child.join()
        return f"the process ended with status {child.exitcode}"


def fastest_tiles(timed: Sequence[tuple[dict, list]]) -> list[dict]:
    """For each shape, among those whose results were right. The kernels' time counts if the device recorded it."""
    best: dict[tuple, tuple[float, dict]] = {}
    for row, cells in timed:
        times = [float(cell) for cell in cells[2:] if cell != NOT_RUN]
        if times and WRONG not in cells[1]:
            shape = tuple(row[key] for key in ("recipe", "m", "n", "k"))
            best[shape] = min(best.get(shape, (times[0], row)), (times[0], row), key=lambda each: each[0])
    return [row for _, row in best.values()]


def device(target: str) -> Iterator[Sequence[str]]:
    driver = gpu.check_device(target)
    yield (str(driver.device()) if driver else "the first device",)


class Report:
    def __init__(self, path: Path) -> None:
        self._file, self._table, self.lines = path.open("w"), None, []

    def write(self, text: str) -> None:
        """At once, so that a crash loses nothing."""
        self.lines.append(text)
        for file in sys.stdout, self._file:
            print(text, file=file, flush=True)

    def row(self, table: str, cells: Sequence[object]) -> None:
        if table != self._table:
            self._table, header = table, TABLES[table]
            self.write(f"\n## {table}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        self.write(f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser("python check.zip", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PART_SECONDS, default=list(PART_SECONDS), help="by default, all")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--tuning", type=Path, default=Path("gpu-tuning.json"), help="where the fastest tiles go")
    parser.add_argument("--time-factor", type=float, default=1, help="multiplies each limit on time")
    arguments, plan = parser.parse_args(), json.loads(Path(__file__).with_name("plan.json").read_text())
    ((_, (found,)),) = results([{"function": "run.device", "arguments": {"target": plan["target"]}}], 300)
    if found.startswith(FAILED):
        sys.exit(f"error: {found.split(': ', 2)[-1]}")
    report = Report(arguments.output)
    report.write(f"# scaledmm {scaledmm.__version__} for {plan['target']}, on {found}, with torch {torch.__version__}")
    report.write(METHOD)
    took, timed_tiles = [], []
    for part in arguments.parts:
        start = time.monotonic()
        for check, cells in results(plan["parts"][part], PART_SECONDS[part] * arguments.time_factor):
            report.row(check["table"], [check["title"], *cells])
            timed_tiles += [(check["tuned"], cells)] if "tuned" in check else []
        took.append(f"{part} {time.monotonic() - start:.0f} s")
    if fastest := fastest_tiles(timed_tiles):
        arguments.tuning.write_text(json.dumps({"tiles": fastest}, indent=1))
        report.write(f"\nThe fastest tiles are in {arguments.tuning}, for `scaledmm compile --tuning`.")
    wrong, failed, skipped = (sum(word in line for line in report.lines) for word in (WRONG, FAILED, SKIPPED))
    report.write(f"\n{wrong} wrong, {failed} failed, {skipped} not run for lack of time. Parts: {', '.join(took)}.")
    return int(wrong + failed > 0)


if __name__ == "__main__":
    sys.exit(main())
