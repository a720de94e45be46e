"""Tokens a second, beside llama.cpp and eager transformers."""

import time

import numpy as np
import torch

from language import distances, models, peers

PREFILL, DECODE = 512, 32


def speed(bench):
    """Tokens a second, beside llama.cpp."""
    folder = models.checkpoint(bench.model, bench.work, layers=bench.layers)
    threads, ours = bench.threads, dict(_ours(bench))
    engines = {name: peers.Ours(bench, folder, head=bench.head, **choices) for name, (choices, _) in ours.items()}
    for kind in sorted({kind for _, kind in ours.values()}):
        settings = threads, bench.work, bench.head, context(bench)
        engines[f"llama.cpp {kind}"] = peers.LlamaCpp(folder, kind, *settings)
    if bench.eager:
        engines["transformers bfloat16"] = peers.Eager(folder, torch.bfloat16, threads)
    timed = best(engines.values(), bench)
    yield ["Engine", "Perplexity", "KL", "Decode, tokens/s", "Prefill, tokens/s", "Decode / peer", "Prefill / peer"]
    for name, engine in engines.items():
        speeds, ratios, figures = timed[engine], ["", ""], ["", ""]
        if name in ours:
            ratios = [f"{x:.2f}" for x in speeds / timed[engines[f"llama.cpp {ours[name][1]}"]]]
        if bench.model == "smollm2":  # the others are random
            found = distances.of(bench, engine, folder)
            figures = [f"{found['perplexity']:.2f}", f"{found['kl']:.4f}"]
        yield [name, *figures, f"{speeds[0]:.1f}", f"{speeds[1]:.0f}", *ratios]


def context(bench):
    return max(bench.prompt + DECODE + 1, 1024)


def best(engines, bench):
    """Each engine's speeds of decode and of prefill."""
    seconds = bench.turns({engine: engine for engine in engines}, lambda engine: _measure(engine, bench.prompt), 2)
    return {engine: 1 / each for engine, each in seconds.items()}


def _ours(bench):
    """Each of our engines, with its choices and llama.cpp's type of the same width."""
    if models.has_experts(bench.model):
        format = models.SHAPES[bench.model].format
        for recipe in bench.recipes or ("stored", "int8"):
            choices = {"activations": "int8"} if recipe == "int8" else {}
            yield f"scaledmm {format}, {recipe} activations", (choices, "MXFP4" if format == "mxfp4" else "Q4_0")
    else:
        for recipe in bench.recipes or ("nvfp4a8", "mxfp4a8", "fp8"):
            yield f"scaledmm {recipe}", (peers.choices(recipe), "Q4_0" if "fp4" in recipe else "Q8_0")


def _measure(engine, prompt):
    """Seconds a token, in decode the median. Every engine computes the head for the last token only."""
    tokens = np.random.default_rng(0).integers(1000, size=max(PREFILL, prompt)).tolist()
    time.sleep(0.2)  # the threads of the engine before stop spinning
    token, times = engine.prefill(tokens[:prompt]), [time.perf_counter()]
    for _ in range(DECODE):
        token = engine.decode(token)
        times.append(time.perf_counter())
    engine.prefill(tokens[:PREFILL])
    return np.median(np.diff(times)), (time.perf_counter() - times[-1]) / PREFILL
