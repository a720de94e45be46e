"""Check this machine's GPU: hold its results to the reference, and time it beside PyTorch.

The verdict on correctness comes within two minutes, and the most telling timings within eight. The exit status is 1 if
a check fails or a result is wrong, and otherwise 5 if there was no time for some check.

Example:
  scaledmm check-gpu --parts correctness
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from scaledmm import targets
from scaledmm.errors import InputError
from scaledmm.gpu_check.plans import PART_SECONDS, USUAL_PARTS, Build, Check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="a name that `scaledmm targets` lists (default: this machine's GPU)")
    add_size(parser)
    add_choice(parser)
    add_running(parser)


def add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", metavar="N", type=int, default=8192, help="of the timed matmuls and attention")


def add_choice(parser: argparse.ArgumentParser, parts: Sequence[str] = USUAL_PARTS) -> None:
    parser.add_argument("--parts", nargs="+", choices=PART_SECONDS, default=parts, help=f"default: {' '.join(parts)}")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="only the checks with one of these in their titles")


def add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    add("--tuning", metavar="FILE", type=Path, default=Path("gpu-tuning.json"), help="where the fastest tiles go")
    add("--time-factor", metavar="X", type=float, default=1, help="multiplies each limit on time")


def run(arguments: argparse.Namespace) -> int:
    import torch

    target = targets.resolve(arguments.target or ("rocm" if torch.version.hip else "cuda"))

    from scaledmm.gpu_check import planning

    checks, builds = planning.plan(target, arguments.size, arguments.parts, arguments.only)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as root:
        return run_checks(arguments, target.name, checks, Path(root), builds)


def run_checks(
    arguments: argparse.Namespace, target: str, checks: Sequence[Check], root: Path, builds: Mapping[str, Build]
) -> int:
    from scaledmm.gpu_check import running

    if not 0 < arguments.time_factor <= 1000:
        raise InputError(f"--time-factor is {arguments.time_factor}; it must be above 0 and at most 1000")
    report = running.open_report(arguments.output, target)
    running.run(checks, root, builds, report, arguments.time_factor)
    report.write_tuning(arguments.tuning)
    print(f"The report is in {arguments.output}.")
    return report.status
