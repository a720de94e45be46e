"""Whole quantised models beside the faster of eager float32 and bfloat16, and single layers beside eager in each type.

python tools/model_benchmark models --threads 1 2
python tools/model_benchmark models --models minilm --recipes mxint8a8 fp8 --peers onnxruntime --no-timing
python tools/model_benchmark layers

Each model's distance from the float32 original is on the inputs that it is timed on. samples.py names their packages.
"""

import argparse
import copy
import functools
import math
import os
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import layers
import peers
import torch
from models import MODELS
from recipes import RECIPES, USUAL, in_bfloat16, inputs_for, quantised

import scaledmm

HOPELESS = 2  # times as slow as the other type, after which eager bfloat16 is not timed again


def race(entrants, seconds):
    """The best time of each. They take turns, so that a noisy spell hits them all."""
    best, rounds, end = defaultdict(lambda: math.inf), 0, time.perf_counter() + seconds
    while rounds < 2 or time.perf_counter() < end:
        for name, call in entrants.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
        rounds += 1
    return best


@functools.cache
def bfloat16_is_worth_timing():
    """Without bfloat16 instructions, eager takes many times as long in that type."""
    operands = {dtype: torch.ones(256, 256, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}
    times = race({dtype: functools.partial(torch.mm, x, x) for dtype, x in operands.items()}, 0.2)
    return times[torch.bfloat16] < HOPELESS * times[torch.float32]


def eager_entrants(module, inputs):
    entrants = {"float32": functools.partial(module, *inputs)}
    if bfloat16_is_worth_timing():
        entrants["bfloat16"] = functools.partial(copy.deepcopy(module).bfloat16(), *in_bfloat16(inputs))
    return entrants


def compile_to(folder, workload, recipe, arguments):
    """Returns the CPU seconds that the compile took, its subprocesses' included."""
    note = folder / "compile_seconds.txt"
    if not (arguments.reuse and note.exists()):
        module, example = quantised(workload, recipe), inputs_for(recipe, next(iter(workload.inputs.values())))
        start = sum(os.times()[:4])
        scaledmm.compile(module, example, dynamic_shapes=workload.dynamic_shapes).save(folder)
        note.write_text(str(sum(os.times()[:4]) - start))
        if arguments.verify and not (report := scaledmm.verify(module, example)):
            raise SystemExit(f"{folder.name}:\n{report}")
    return float(note.read_text())


def entrants_of(workload, inputs, models, arguments):
    """Each function, with the inputs in its own type."""
    entrants = {recipe: (model, inputs_for(recipe, inputs)) for recipe, model in models.items()}
    if "inductor" in arguments.peers:
        entrants["Inductor"] = peers.inductor(workload.model, inputs, bfloat16_is_worth_timing()), inputs
    if "onnxruntime" in arguments.peers:
        entrants["onnxruntime int8"] = peers.onnxruntime_int8(workload.model, inputs), inputs
    return entrants


def distance(model, given, original, inputs):
    """The original gets the inputs as they were before any rounding to bfloat16."""
    return f"{scaledmm.evaluate(lambda *_: model(*given), original, inputs).distance:.3f}"


def workloads(arguments):
    for name in arguments.models:
        torch.manual_seed(0)
        workload = MODELS[name]()
        workload.model.eval().requires_grad_(False)
        yield name, workload


def measure_distances(arguments):
    """Of the quantised modules in eager, which needs no compile."""
    row("Model", "Recipe", "Distance")
    for _, workload in workloads(arguments):
        models = {recipe: quantised(workload, recipe) for recipe in arguments.recipes}
        for label, inputs in workload.inputs.items():
            for recipe, entrant in entrants_of(workload, inputs, models, arguments).items():
                row(label, recipe, distance(*entrant, workload.model, inputs))


def time_models(arguments):
    speeds = defaultdict(list)
    row("Model", "Recipe", "Threads", "Eager, ms", "Time, ms", "Speed", "Distance", "Compile, CPU s")
    for name, workload in workloads(arguments):
        folders = {recipe: arguments.work / f"{name}-{recipe}" for recipe in arguments.recipes}
        compiles = {recipe: compile_to(folder, workload, recipe, arguments) for recipe, folder in folders.items()}
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            models = {recipe: scaledmm.load(folder, threads) for recipe, folder in folders.items()}
            for label, inputs in workload.inputs.items():
                eager, entrants = (
                    eager_entrants(workload.model, inputs),
                    entrants_of(workload, inputs, models, arguments),
                )
                calls = {recipe: functools.partial(model, *given) for recipe, (model, given) in entrants.items()}
                times = race(eager | calls, arguments.seconds)
                fastest = min(times[dtype] for dtype in eager)
                for recipe, entrant in entrants.items():
                    speeds[recipe, threads].append(speed := fastest / times[recipe])
                    figures = f"{fastest * 1e3:.1f}", f"{times[recipe] * 1e3:.1f}", f"{speed:.2f}"
                    compile_seconds = f"{compiles[recipe]:.0f}" if recipe in compiles else ""
                    row(label, recipe, threads, *figures, distance(*entrant, workload.model, inputs), compile_seconds)
    for (recipe, threads), ratios in speeds.items():
        row("Geometric mean", recipe, threads, "", "", f"{statistics.geometric_mean(ratios):.2f}", "", "")


def time_layers(arguments):
    types = ("float32", "bfloat16")
    warnings.filterwarnings("ignore", "the program holds no quantised matmul")
    row("Layer", "Threads", *(title for name in types for title in (f"Eager {name}, ms", "Speed")))
    for label, (module, inputs) in layers.cases().items():
        if arguments.only and arguments.only not in label:
            continue
        typed = {"float32": (module, inputs), "bfloat16": (copy.deepcopy(module).bfloat16(), in_bfloat16(inputs))}
        for name, (each, given) in typed.items():
            scaledmm.compile(each, given).save(arguments.work / name)
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            entrants = {}
            for name, (each, given) in typed.items():
                entrants["eager", name] = functools.partial(each, *given)
                entrants["ours", name] = functools.partial(scaledmm.load(arguments.work / name, threads), *given)
            times = race(entrants, arguments.seconds)
            figures = ((times["eager", name] * 1e3, times["eager", name] / times["ours", name]) for name in types)
            row(label, threads, *(f"{figure:.2f}" for pair in figures for figure in pair))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("models", "layers"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=USUAL)
    parser.add_argument("--only", metavar="TEXT", help="the layers whose names hold this")
    parser.add_argument("--threads", nargs="*", type=int, default=[1], help="with none, models are only compiled")
    parser.add_argument("--seconds", type=float, default=2, help="for each input, after two rounds at least")
    parser.add_argument("--peers", nargs="+", choices=("onnxruntime", "inductor"), default=[], help="on the original")
    parser.add_argument("--no-timing", action="store_true", help="only the distances, in eager, with no compile")
    parser.add_argument("--verify", action="store_true", help="also hold each compiled model to eager")
    parser.add_argument("--work", type=Path, default=Path("build/model_benchmark"), help="for the compiled folders")
    parser.add_argument("--reuse", action="store_true", help="time the folders that are there already")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        of_models = measure_distances if arguments.no_timing else time_models
        (of_models if arguments.table == "models" else time_layers)(arguments)


if __name__ == "__main__":
    main()
