"""What each `quantize` recipe costs SmolLM2, on separate windows of a text."""

from pydoc_data.topics import topics

import models
import peers
import torch
import transformers

from scaledmm.quantisation.conversions import CONVERSIONS

WINDOWS, LENGTH = 8, 512


def table(arguments):
    folder, texts = models.checkpoint("smollm2", arguments.work), windows(arguments.text)
    yield ["`quantize`", "Perplexity"]
    yield ["the original, in transformers, float32", of(peers.Eager(folder, torch.float32, arguments.threads), texts)]
    for recipe in arguments.recipes or ("None", *CONVERSIONS):
        quantize = None if recipe == "None" else recipe
        yield [f"`{recipe}`", of(peers.Ours(folder, arguments.threads, quantize=quantize, head=arguments.head), texts)]


def windows(file):
    text = file.read_text() if file else "\n".join(topics[name] for name in sorted(topics))
    tokens = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)(" ".join(text.split()), verbose=False).input_ids
    return torch.tensor(tokens).unfold(0, LENGTH, max(LENGTH, len(tokens) // WINDOWS))[:WINDOWS]


def of(engine, texts):
    losses = [torch.nn.functional.cross_entropy(engine.logits(text.tolist())[:-1], text[1:]) for text in texts]
    return f"{torch.stack(losses).mean().exp():.2f}"
