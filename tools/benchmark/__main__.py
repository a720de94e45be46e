"""Measures scaledmm beside its peers, and prints a table or rewrites the manual's.

    python tools/benchmark layers --threads 1 2     prints one table; TABLE --help gives its own options
    python tools/benchmark --docs                   measures each table of the manual again, and rewrites it
    python tools/benchmark --docs layers "speed 1b" only those whose commands start so

Compiled models and peers' files are kept in --work. To time on idle cores, run with --prepare first, and then without.
"""

import argparse
import importlib
import shlex
import sys
import warnings
from pathlib import Path

import manual
from harness import Bench

sys.path.append(str(Path(__file__).parents[2] / "test"))  # some tables draw their programs as the tests do

# Each is a function of that name in this module, which takes a Bench and yields a header and then rows. Its docstring
# is its help, and the module's `add_options`, if it has one, adds its options. Only the module in use is imported.
TABLES = {
    **dict.fromkeys(("recipes", "shapes", "linears", "quantisers", "batches", "threads"), "matmuls.tables"),
    **dict.fromkeys(("experts", "training"), "grouped"),
    **dict.fromkeys(("models", "distances"), "whole_models.tables"),
    **dict.fromkeys(("engines", "serving", "chart", "speed", "quality", "start"), "language"),
    "peaks": "matmuls.peaks",
    "compiles": "compiling",
    "layers": "layers",
    "tasks": "tasks",
    "growth": "growth",
    "costs": "runtime_costs",
    "dynamo": "torch_compile",
    "verifier": "verifier",
}


def common_options():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--work", type=Path, default=manual.ROOT / "build/benchmark", help="what is kept between runs")
    parser.add_argument("--prepare", action="store_true", help="compile and convert, but time and write nothing")
    parser.add_argument("--reuse", action="store_true", help="take kept models though scaledmm's source has changed")
    parser.add_argument("--rounds", type=int, default=5, help="the best of this many counts (default: 5)")
    return parser


def measure(command):
    """The rows of a table, which are printed as they come."""
    name, *words = command
    module = importlib.import_module(TABLES[name])
    table = getattr(module, name)
    parser = argparse.ArgumentParser(f"benchmark {name}", description=table.__doc__, parents=[common_options()])
    if hasattr(module, "add_options"):
        module.add_options(parser)
    bench, rows = parser.parse_args(words, Bench()), []
    for row in table(bench):
        rows.append(row)
        if not bench.prepare:
            print(*manual.markdown(rows)[0 if len(rows) == 1 else -1 :], sep="\n", flush=True)
    return rows


def main(words):
    warnings.filterwarnings("ignore", "the program holds no quantised")
    if words and words[0] in TABLES:
        measure(words)
        return
    parser = argparse.ArgumentParser(
        "benchmark",
        description=__doc__,
        epilog=f"tables: {', '.join(TABLES)}",
        parents=[common_options()],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--docs", metavar="START", nargs="*", required=True, help="rewrite the manual's tables")
    given, common = parser.parse_args(words), common_options()
    passed_on = [f"--work={given.work}", *["--prepare"] * given.prepare, *["--reuse"] * given.reuse]
    passed_on += [f"--rounds={given.rounds}"] * (given.rounds != common.get_default("rounds"))
    for page, command in manual.commands(given.docs):
        print(f"\n{page.name}: {command}", flush=True)
        rows = measure([*shlex.split(command), *passed_on])
        if not given.prepare:
            manual.rewrite(page, command, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
