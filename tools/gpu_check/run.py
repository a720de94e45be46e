"""Runs the checks of an unpacked bundle, as `scaledmm check-gpu` does."""

import argparse
import pickle
import sys
from pathlib import Path

from scaledmm.cli import check_gpu
from scaledmm.cli.main import guarded
from scaledmm.gpu_check import plans


def run() -> int:
    root = Path(__file__).parent
    target, checks = pickle.loads((root / "checks.pickle").read_bytes())
    parts = list(dict.fromkeys(check.part for check in checks))
    parser = argparse.ArgumentParser("python check.zip", description=check_gpu.__doc__.partition("Example")[0])
    check_gpu.add_choice(parser, [part for part in parts if part in plans.USUAL_PARTS] or parts)
    check_gpu.add_running(parser)
    arguments = parser.parse_args()
    return check_gpu.run_checks(arguments, target, plans.chosen(checks, arguments.parts, arguments.only), root, {})


if __name__ == "__main__":
    sys.exit(guarded("check.zip", run))
