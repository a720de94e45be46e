"""Holds seeded random programs to eager, each at several sizes, on one thread and two.

python tools/program_sweep.py --count 2000
python tools/program_sweep.py --seeds 17 204
python tools/program_sweep.py --tosa
"""

import argparse
import gc
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from support.ops import programs, verdicts

import scaledmm.importer.fx  # noqa: F401 (once, and not in each worker)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these")
    parser.add_argument("--tosa", action="store_true", help="run what --emit tosa writes, in Arm's reference model")
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    gc.freeze()  # or each collection visits all of torch
    gc.set_threshold(20_000)
    counts: Counter[str] = Counter()
    for program, verdict, detail in verdicts.judged(map(programs.draw, seeds), arguments.tosa):
        counts[verdict] += 1
        print(f"{program.seed}: {verdict}: {detail[:500]}", flush=True)
        if verdict != verdicts.RIGHT:
            print(program, end="\n\n", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts.VERDICTS))
    return any(counts[verdict] for verdict in (verdicts.WRONG, verdicts.FAILED, verdicts.CRASHED))


if __name__ == "__main__":
    sys.exit(main())
