"""Holds ops to eager on PyTorch's OpInfo samples and our own, many cases to a compiled module.

    python tools/op_sweep.py                    # every sample of the Core ATen and nn.functional ops: hours
    python tools/op_sweep.py --count 2 --results sweep.json
    python tools/op_sweep.py --ops sort topk --kinds edges dynamic
    python tools/op_sweep.py --ops rows --count 2 --tosa    # as TOSA, in Arm's reference model

With --results, a case that was right in an earlier run is not run again.
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from support.ops import cases, listing, sweep

from scaledmm.lowering.torch.table import ROWS

_CASES: list[cases.Case] = []  # a forked worker finds them here


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--ops", nargs="+", default=["reach"], help="OpInfo entries; `reach`; `rows`, the table's samples"
    )
    parser.add_argument("--kinds", nargs="+", default=list(cases.KINDS), choices=cases.KINDS)
    parser.add_argument("--count", type=int, help="the most samples of one entry and kind (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=24, help="cases to a module")
    parser.add_argument("--tosa", action="store_true", help="run what --emit tosa writes, in Arm's reference model")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--table", action="store_true", help="only print the table of ops, for docs/ops.md")
    arguments = parser.parse_args()
    if arguments.table:
        print(listing.markdown())
        return 0
    groups = {"reach": cases.reach(), "rows": [name for row in ROWS for name in row.samples]}
    names = dict.fromkeys(
        entry for op in arguments.ops for name in groups.get(op, [op]) for entry in cases.entries(name)
    )
    drawn = [
        case
        for kind in arguments.kinds
        for name in names
        for case in cases.draw(name, kind, arguments.count, arguments.seed, arguments.tosa)
    ]
    gc.freeze()  # or each collection visits all of torch
    path = arguments.results
    results = json.loads(path.read_text()) if path and path.exists() else {}
    _CASES.extend(
        case for case in drawn if results.get(case.name, {}).get("verdict") not in (sweep.RIGHT, sweep.UNTRACED)
    )
    for name, outcome in _run(arguments.batch, arguments.tosa):
        results[name] = dataclasses.asdict(outcome)
        if outcome.verdict != sweep.RIGHT:
            print(f"{outcome.verdict}: {name}: {outcome.detail}", flush=True)
        if path:
            path.write_text(json.dumps(results))
    counts = Counter((case.name.split("/")[1], results[case.name]["verdict"]) for case in drawn)
    print(f"\n{len(names)} entries, {len(drawn)} cases\n{'':14}", *(f"{verdict:>13}" for verdict in sweep.VERDICTS))
    for kind in arguments.kinds:
        print(f"{kind:14}", *(f"{counts[kind, verdict]:13}" for verdict in sweep.VERDICTS))
    _count_rows([results[case.name] for case in drawn])
    return any(verdict in (sweep.WRONG, sweep.FAILED) for _, verdict in +counts)


def _count_rows(results: list[dict]) -> None:
    """A row is right if a case that reaches it is, and none is wrong."""
    right, wrong = (
        {row for result in results if result["verdict"] == verdict for row in result["rows"]}
        for verdict in (sweep.RIGHT, sweep.WRONG)
    )
    others = [row.names[0] for row in ROWS if row.names[0] not in right - wrong]
    print(f"\n{len(ROWS) - len(others)} of {len(ROWS)} rows are right. The others:", *others)


def _run(batch: int, tosa: bool):
    """In a worker, which a signal may kill. A module that fails as a whole is halved until one case is left."""
    pending = [list(range(start, min(start + batch, len(_CASES)))) for start in range(0, len(_CASES), batch)][::-1]
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            broken = False
            while pending and not broken:
                indices = pending.pop()
                try:
                    yield from worker.submit(_outcomes, indices, tosa).result().items()
                except Exception as error:
                    broken = isinstance(error, BrokenProcessPool)
                    if len(indices) == 1:
                        verdict = sweep.REFUSED if str(error).startswith("UnsupportedProgramError") else sweep.FAILED
                        yield _CASES[indices[0]].name, sweep.Outcome(verdict, str(error)[:400])
                    else:
                        pending += _halves(indices, str(error))


def _halves(indices: list[int], message: str) -> list[list[int]]:
    """The case that the message names goes alone."""
    named = [index for place, index in enumerate(indices) if f"layer '{place}'" in message][:1]
    first = named or indices[: len(indices) // 2]
    return [[index for index in indices if index not in first], first]


def _outcomes(indices: list[int], tosa: bool) -> dict[str, sweep.Outcome]:
    try:
        return sweep.outcomes([_CASES[index] for index in indices], tosa=tosa)
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from None  # not every error can be pickled


if __name__ == "__main__":
    sys.exit(main())
