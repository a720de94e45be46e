"""Runs other projects' tests through scaledmm, from a folder that holds their files. docs/tosa.md says how to fill it.

python tools/outside_suites FOLDER [-k REGEX] [--sample N]

It prints each case that is neither right nor compiled, with the cause, and a count for each folder. The exit status
is 1 if a case is wrong or ends in an internal error.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import arm
import emitted
import upstream
from outcomes import FAULTS, GOOD

# Each kind of file, what lists the names of its cases, and what runs the chosen ones.
SUITES = {
    "desc.json": (lambda file: [file.parent.name], arm.run),
    emitted.EAGER: (lambda file: [file.parent.name], emitted.run),
    "*.mlir": (upstream.functions_in, upstream.run_functions),
    "*_test.py": (upstream.importer_tests_in, upstream.run_importer_tests),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose path and name match")
    parser.add_argument("--sample", type=int, metavar="N", help="at most N of each group, always the same ones")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "the program holds no quantised matmul")
    totals = Counter()
    for pattern, (names_in, run) in SUITES.items():
        groups = defaultdict(list)
        for file in sorted(arguments.folder.rglob(pattern)):
            group = file if "*" in pattern else file.parent.parent
            groups[group] += [(file, name) for name in names_in(file) if re.search(arguments.k, f"{group}/{name}")]
        for group, cases in groups.items():
            if chosen := sorted(random.Random(0).sample(cases, min(len(cases), arguments.sample or len(cases)))):
                totals += report(group, run(chosen))
    if not totals:
        parser.error(f"{arguments.folder} holds no such case")
    return int(any(totals[fault] for fault in FAULTS))


def report(group, outcomes):
    for name, outcome in outcomes.items():
        if outcome.verdict not in GOOD:
            print(f"  {outcome.verdict}: {name}: {' '.join(outcome.detail.split())[:300]}")
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    kernels = [kernel for outcome in outcomes.values() for kernel in outcome.kernels]
    tuned = f"; {sum('portable' not in kernel for kernel in kernels)} of {len(kernels)} matmuls tuned" * bool(kernels)
    print(f"{group}: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}{tuned}", flush=True)
    return counts


if __name__ == "__main__":
    sys.exit(main())
