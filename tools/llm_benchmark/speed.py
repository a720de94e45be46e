"""Tokens a second, beside llama.cpp and eager transformers. The engines take turns, and the best round counts."""

import time

import models
import numpy as np
import peers
import torch

PREFILL, PROMPT, DECODE = 512, 32, 32


def table(arguments):
    folder, threads = models.checkpoint(arguments.model, arguments.work), arguments.threads
    rivals = {recipe: "Q4_0" if "fp4" in recipe else "Q8_0" for recipe in arguments.recipes or ("mxfp4", "fp8")}
    engines = {f"scaledmm {recipe}": peers.Ours(folder, recipe, threads, arguments.head) for recipe in rivals}
    for kind in sorted(set(rivals.values())):
        engines[f"llama.cpp {kind}"] = peers.LlamaCpp(folder, kind, threads, arguments.work, arguments.head)
    rounds = [{name: _measure(engine) for name, engine in engines.items()} for _ in range(arguments.rounds)]
    best = {name: np.max([round[name] for round in rounds], 0) for name in engines}
    engines.clear()
    eager = {
        f"transformers {name}": np.array(_measure(peers.Eager(folder, getattr(torch, name), threads), DECODE // 2))
        for name in ("bfloat16", "float32")
    }
    yield [
        "Engine",
        "Decode, tokens/s",
        "Prefill, tokens/s",
        "Decode / llama.cpp",
        "Prefill / llama.cpp",
        "Decode / eager",
    ]
    for name, speeds in (best | eager).items():
        ratios = ["", "", ""]
        if rival := rivals.get(name.removeprefix("scaledmm ")):
            fastest_eager = max(decode for decode, _ in eager.values())
            ratios = [f"{ratio:.2f}" for ratio in (*speeds / best[f"llama.cpp {rival}"], speeds[0] / fastest_eager)]
        yield [name, f"{speeds[0]:.1f}", f"{speeds[1]:.0f}", *ratios]


def _measure(engine, decode=DECODE):
    """Decode is the median token after a short prompt. Every engine computes the head for the last token only."""
    tokens = np.random.default_rng(0).integers(1000, size=PREFILL).tolist()
    time.sleep(0.2)  # the threads of the engine before stop spinning
    token, times = engine.prefill(tokens[:PROMPT]), [time.perf_counter()]
    for _ in range(decode):
        token = engine.decode(token)
        times.append(time.perf_counter())
    engine.prefill(tokens)
    return 1 / np.median(np.diff(times)), PREFILL / (time.perf_counter() - times[-1])
