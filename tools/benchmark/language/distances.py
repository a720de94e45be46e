"""How far each `quantize` recipe takes SmolLM2 from the original."""

import dataclasses
import functools
import hashlib
import platform

import torch
import transformers

import scaledmm
from language import models, peers
from scaledmm.quantisation.conversions import CONVERSIONS


def quality(bench):
    """Each recipe's perplexity and KL on SmolLM2."""
    folder = models.checkpoint("smollm2", bench.work)
    yield ["`quantize`", "Perplexity", "The original's", "KL", "Same top token"]
    for recipe in bench.recipes or ("None", *CONVERSIONS):
        engine = peers.Ours(bench, folder, head=bench.head, **peers.choices(recipe))
        found = of(bench, engine, folder)
        perplexities = (f"{found[name]:.2f}" for name in ("perplexity", "original_perplexity"))
        yield [f"`{recipe}`", *perplexities, f"{found['kl']:.4f}", f"{found['agreement']:.1%}"]


def of(bench, engine, folder):
    """Kept for each text. The default one comes with Python, and changes with it."""

    def compute():
        report = scaledmm.evaluate(engine.logits, _original(folder), text=bench.text)
        return {name: figure for name, figure in dataclasses.asdict(report).items() if name != "layers"}

    text = hashlib.sha256(bench.text.read_bytes()).hexdigest()[:16] if bench.text else platform.python_version()
    return bench.figures(f"distances {engine.name} {text}", compute, ours=isinstance(engine, peers.Ours))


@functools.cache
def _original(folder):
    """It keeps each window's logits for the next engine, since they take longer than any engine's own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    forward = model.forward
    kept = functools.cache(lambda tokens: forward(torch.tensor([tokens]), use_cache=False).logits)
    model.forward = lambda ids: kept(tuple(ids[0].tolist()))
    return model
