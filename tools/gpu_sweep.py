"""Runs random matmuls on GPU targets in the tests' interpreters, against the reference. It needs no GPU.

The tests keep to a few small shapes. IREE chooses tiles and instructions by shape, so this draws others.

    python tools/gpu_sweep.py mi355x h100 --seed 1 --dynamic
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import torch

from scaledmm import targets

sys.path.append(str(Path(__file__).parents[1] / "test"))

from support.calls import FP4, FP8, RECIPES, Call, Matmuls, assert_within_bound, draw
from support.gpu import builds, simulation

ROWS = (1, 2, 16, 33, 64, 65, 128, 200, 256, 512)
COLUMNS = (1, 16, 24, 64, 130, 256, 512, 1024)
DEPTHS = (32, 96, 128, 256, 416, 512, 1024, 2048)
RESULTS = (torch.float32, torch.bfloat16, torch.float16)


def random_call(chance: random.Random, recipe: str, target: str) -> Call:
    """Most have the FP8 types that the target's unit takes."""
    elements = FP8[2:] if target == "rocm:gfx942" and "mx" not in recipe else FP8[:2]
    a, b = [FP4] * 2 if RECIPES[recipe].element == FP4 else chance.choices(elements, (3, 1), k=2)
    m, n, k = map(chance.choice, (ROWS, COLUMNS, DEPTHS))
    return draw(
        recipe,
        m,
        max(n, 16 if m < 16 else 1),
        k,
        a=a,
        b=b,
        swizzle=chance.choice(RECIPES[recipe].swizzles),
        bias=chance.choice((None, *RESULTS)),
        result=chance.choice(RESULTS),
        values=chance.choice(("normal", "special")) if min(m, n) >= 16 else "normal",
    )


def sweep(target: str, arguments: argparse.Namespace, folder: Path) -> int:
    """One module with a call of each recipe. Returns how many results were wrong."""
    chance = random.Random(f"{target} {arguments.seed}")
    calls = [random_call(chance, recipe, target) for recipe in arguments.recipes]
    module = Matmuls(calls, chance.choices(("b", ""), k=len(calls)))
    made = builds.build(folder, module.export(arguments.dynamic), target, arguments.kernels)
    print(f"{target}: {made.spilled_bytes()} bytes spilled")
    sets = [[call.with_rows(m) for call in calls] for m in (17, 150)] if arguments.dynamic else [calls]
    run, wrong = simulation.run(made.folder, [module.inputs(each) for each in sets], target), 0
    for results, each in zip(run.results, sets, strict=True):
        for got, call, label in zip(results, each, made.labels(), strict=True):
            try:
                assert_within_bound(got, call)
                print(f"  right  {label}: {call}")
            except AssertionError as error:
                print(f"  WRONG  {label}: {error}")
                wrong += 1
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", metavar="TARGET")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--kernels", choices=("tuned", "portable"), default="tuned")
    parser.add_argument("--dynamic", action="store_true", help="compile for any M, and call with few rows and many")
    arguments, wrong = parser.parse_args(), 0
    for name in arguments.targets:
        with tempfile.TemporaryDirectory() as folder:
            wrong += sweep(targets.resolve(name).name, arguments, Path(folder))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
