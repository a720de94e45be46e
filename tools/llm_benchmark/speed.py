"""Tokens a second, beside llama.cpp and eager transformers. The engines take turns, and the best round counts."""

import time

import models
import numpy as np
import peers
import quality
import torch

PREFILL, DECODE = 512, 32


def table(arguments):
    folder = models.checkpoint(arguments.model, arguments.work, layers=arguments.layers)
    threads, ours = arguments.threads, dict(_ours(arguments))
    engines = {name: peers.Ours(folder, threads, head=arguments.head, **choices) for name, (choices, _) in ours.items()}
    for kind in sorted({kind for _, kind in ours.values()}):
        settings = threads, arguments.work, arguments.head, context(arguments)
        engines[f"llama.cpp {kind}"] = peers.LlamaCpp(folder, kind, *settings)
    if arguments.eager:
        engines["transformers bfloat16"] = peers.Eager(folder, torch.bfloat16, threads)
    timed = best(engines.values(), arguments)
    yield ["Engine", "Perplexity", "KL", "Decode, tokens/s", "Prefill, tokens/s", "Decode / peer", "Prefill / peer"]
    for name, engine in engines.items():
        speeds, ratios, distances = timed[engine], ["", ""], ["", ""]
        if name in ours:
            ratios = [f"{x:.2f}" for x in speeds / timed[engines[f"llama.cpp {ours[name][1]}"]]]
        if arguments.model == "smollm2":  # the others are random
            found = quality.of(engine, folder, arguments.text)
            distances = [f"{found['perplexity']:.2f}", f"{found['kl']:.4f}"]
        yield [name, *distances, f"{speeds[0]:.1f}", f"{speeds[1]:.0f}", *ratios]


def context(arguments):
    return max(arguments.prompt + DECODE + 1, 1024)


def best(engines, arguments):
    """Each engine's speeds of decode and of prefill."""
    rounds = [{engine: _measure(engine, arguments.prompt) for engine in engines} for _ in range(arguments.rounds)]
    return {engine: np.max([round[engine] for round in rounds], 0) for engine in engines}


def _ours(arguments):
    """Each of our engines, with its choices and llama.cpp's type of the same width."""
    if models.has_experts(arguments.model):
        format = models.SHAPES[arguments.model].format
        for recipe in arguments.recipes or ("stored", "int8"):
            choices = {"activations": "int8"} if recipe == "int8" else {}
            yield f"scaledmm {format}, {recipe} activations", (choices, "MXFP4" if format == "mxfp4" else "Q4_0")
    else:
        for recipe in arguments.recipes or ("nvfp4a8", "mxfp4a8", "fp8"):
            yield f"scaledmm {recipe}", (peers.choices(recipe), "Q4_0" if "fp4" in recipe else "Q8_0")


def _measure(engine, prompt):
    """Decode is the median token after the prompt. Every engine computes the head for the last token only."""
    tokens = np.random.default_rng(0).integers(1000, size=max(PREFILL, prompt)).tolist()
    time.sleep(0.2)  # the threads of the engine before stop spinning
    token, times = engine.prefill(tokens[:prompt]), [time.perf_counter()]
    for _ in range(DECODE):
        token = engine.decode(token)
        times.append(time.perf_counter())
    engine.prefill(tokens[:PREFILL])
    return 1 / np.median(np.diff(times)), PREFILL / (time.perf_counter() - times[-1])
