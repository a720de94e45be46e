"""Runs checks within their parts' limits on time, each as soon as its model is compiled."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path

import torch

import scaledmm
from scaledmm.gpu_check.plans import PART_SECONDS, Build, Check
from scaledmm.gpu_check.report import FAILED, NO_TIME, Report
from scaledmm.gpu_check.results import Built
from scaledmm.gpu_check.workers import Compiles, FailedError, Worker
from scaledmm.targets import gpu

_PATIENCE = 1 / 3  # of its part's time, after which a check counts as hung


def open_report(path: Path, target: str) -> Report:
    """Raises DeviceError if this machine lacks the GPU."""
    driver = gpu.check_device(target)
    found = driver.device() if driver else "the first device"
    return Report(path, f"scaledmm {scaledmm.__version__} for {target}, on {found}, with torch {torch.__version__}")


def run(checks: Sequence[Check], root: Path, builds: Mapping[str, Build], report: Report, time_factor: float) -> None:
    """`root` has the folder of each check, or gets it from `builds`. A part may use the time that others have left."""
    parts, worker = list(dict.fromkeys(check.part for check in checks)), Worker()
    deadline = time.monotonic()
    with Compiles(root, builds, time_factor * max(PART_SECONDS.values())) as compiles:
        try:
            for part in parts:
                start, seconds = time.monotonic(), time_factor * PART_SECONDS[part]
                deadline += seconds
                left = [check for check in checks if check.part == part]
                for check in _as_compiled(left, compiles.futures, deadline):
                    for row in _rows(check, root, compiles.futures, worker, _PATIENCE * seconds, deadline):
                        report.add(check, row)
                report.end_part(part, time.monotonic() - start)
        finally:
            worker.close()


def _as_compiled(left: list[Check], compiles: Mapping[str, futures.Future[None]], deadline: float) -> Iterator[Check]:
    """The first that is ready, each time. At the deadline come all the rest."""
    while left:
        awaited = [compiles.get(check.folder) for check in left]
        if all(awaited):
            futures.wait(filter(None, awaited), max(0, deadline - time.monotonic()), futures.FIRST_COMPLETED)
        yield left.pop(next((index for index, each in enumerate(awaited) if each is None or each.done()), 0))


def _rows(
    check: Check,
    root: Path,
    compiles: Mapping[str, futures.Future[None]],
    worker: Worker,
    patience: float,
    deadline: float,
) -> Iterator[Sequence[object]]:
    compiled = compiles.get(check.folder)
    if compiled and compiled.done() and not compiled.cancelled() and compiled.exception():
        yield [f"{FAILED} to compile: {compiled.exception()}"]
    elif (now := time.monotonic()) >= deadline:
        if compiled:
            compiled.cancel()  # so that the next part's models are compiled sooner
        yield [NO_TIME]
    else:
        try:
            yield from worker.items(partial(_checked, check, root), min(now + patience, deadline))
        except FailedError as error:
            yield [f"{FAILED}: {error}"]
        except TimeoutError:
            yield [NO_TIME if deadline < now + patience else f"{FAILED}: it had not ended after {patience:.0f} s"]


def _checked(check: Check, root: Path) -> Iterable[Sequence[object]]:
    return check.rows(Built(root / check.folder))
