"""Whole quantised models, beside the original in eager and beside other engines. samples.py names their inputs."""

import copy
import functools
import statistics

import torch
from manual import cell
from whole_models.models import MODELS
from whole_models.peers import PEERS
from whole_models.recipes import RECIPES, in_bfloat16, inputs_for, quantised

import scaledmm


def add_options(parser):
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=["mxint8a8"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[])
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--bfloat16", action="store_true", help="against the faster of eager float32 and bfloat16")
    parser.add_argument("--verify", action="store_true", help="also hold each compiled model to eager")


def models(bench):
    """Speed over the original's in eager, for each number of threads, and in brackets the distance from it."""
    compared = bool(bench.peers and bench.recipes)
    titles = [*map(_title, bench.recipes), *(PEERS[peer][0] for peer in bench.peers)]
    yield ["", *titles, *[f"{titles[0]} / the fastest peer"] * compared]
    rows = []
    for name, workload in _workloads(bench):
        engines = {threads: _engines(bench, name, workload, threads) for threads in bench.threads}
        for label, inputs in workload.inputs.items():
            speeds = [_speeds(bench, workload, inputs, *each) for each in engines.items()]
            ratios = tuple(each[0] / max(each[len(bench.recipes) :]) for each in speeds if compared)
            rows.append([*zip(*speeds, strict=True), *[ratios] * compared])
            found = (_distance(bench, workload, label, *each) for each in engines[bench.threads[0]].items())
            cells = (f"{cell(speed)} ({distance:.3f})" for speed, distance in zip(rows[-1], found, strict=False))
            yield [label, *cells, *[ratios] * compared]
    if len(rows) > 1:
        columns = (zip(*column, strict=True) for column in zip(*rows, strict=True))
        yield ["Geometric mean", *(tuple(map(statistics.geometric_mean, column)) for column in columns)]


def distances(bench):
    """Each recipe's distance from the original, in eager, which needs no compile."""
    yield ["", *map(_title, bench.recipes)]
    for _, workload in _workloads(bench):
        module = functools.cache(functools.partial(quantised, workload))
        engines = {
            recipe: lambda *given, recipe=recipe, module=module: module(recipe)(*given) for recipe in bench.recipes
        }
        for label in workload.inputs:
            yield [label, *(f"{_distance(bench, workload, label, *each, 'eager'):.3f}" for each in engines.items())]


def _title(recipe):
    name, _, rest = recipe.partition(":")
    return f"torchao's {rest}" if name == "torchao" else f'`"{name}"`' + ", calibrated" * bool(rest)


def _workloads(bench):
    for name in bench.models:
        torch.manual_seed(0)
        workload = MODELS[name]()
        workload.model.eval().requires_grad_(False)
        yield name, workload


def _engines(bench, name, workload, threads):
    def compile(recipe):
        module, example = quantised(workload, recipe), inputs_for(recipe, workload.example)
        if bench.verify and not (report := scaledmm.verify(module, example)):
            raise SystemExit(f"{name}, {recipe}:\n{report}")
        return scaledmm.compile(module, example, dynamic_shapes=workload.dynamic_shapes)

    ours = {each: bench.loaded(f"{name} {each}", functools.partial(compile, each), threads) for each in bench.recipes}
    return ours | {peer: PEERS[peer][1](bench, name, workload, threads) for peer in bench.peers}


def _speeds(bench, workload, inputs, threads, engines):
    eager = {"float32": functools.partial(workload.model, *inputs)}
    if bench.bfloat16:
        eager["bfloat16"] = functools.partial(copy.deepcopy(workload.model).bfloat16(), *in_bfloat16(inputs))
    calls = {name: functools.partial(engine, *inputs_for(name, inputs)) for name, engine in engines.items()}
    ms = bench.race(eager | calls, threads)
    return [min(ms[dtype] for dtype in eager) / ms[name] for name in engines]


def _distance(bench, workload, label, name, engine, where=""):
    """The mean over the trials. The original gets the inputs as they were before any rounding to bfloat16."""

    def of(inputs):
        return scaledmm.evaluate(lambda *_: engine(*inputs_for(name, inputs)), workload.model, inputs).distance

    trials = workload.trials or [workload.inputs[label]]
    return bench.figures(f"distance {label} {name} {where}", lambda: statistics.mean(map(of, trials)), name in RECIPES)
