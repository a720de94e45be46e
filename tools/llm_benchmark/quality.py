"""How far each `quantize` recipe takes SmolLM2 from the original."""

import dataclasses
import functools

import models
import peers
import torch
import transformers

import scaledmm
from scaledmm.quantisation.conversions import CONVERSIONS


def table(arguments):
    folder = models.checkpoint("smollm2", arguments.work)
    yield ["`quantize`", "Perplexity", "The original's", "KL", "Same top token"]
    for recipe in arguments.recipes or ("None", *CONVERSIONS):
        engine = peers.Ours(folder, arguments.threads, head=arguments.head, **peers.choices(recipe))
        found = of(engine, folder, arguments.text)
        perplexities = (f"{found[name]:.2f}" for name in ("perplexity", "original_perplexity"))
        yield [f"`{recipe}`", *perplexities, f"{found['kl']:.4f}", f"{found['agreement']:.1%}"]


def of(engine, folder, text):
    report = scaledmm.evaluate(engine.logits, _original(folder), text=text)
    return {name: figure for name, figure in dataclasses.asdict(report).items() if name != "layers"}


@functools.cache
def _original(folder):
    """It keeps each window's logits for the next engine, since they take longer than any engine's own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    forward = model.forward
    kept = functools.cache(lambda tokens: forward(torch.tensor([tokens]), use_cache=False).logits)
    model.forward = lambda ids: kept(tuple(ids[0].tolist()))
    return model
