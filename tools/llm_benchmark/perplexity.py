"""What each `quantize` recipe costs SmolLM2, on separate windows of a text."""

from pydoc_data.topics import topics

import models
import torch
import transformers

import scaledmm
from scaledmm.checkpoints.schemes import CONVERSIONS

WINDOWS, LENGTH = 8, 512


def table(arguments):
    text = arguments.text.read_text() if arguments.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)(" ".join(text.split()), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, LENGTH, max(LENGTH, len(tokens) // WINDOWS))[:WINDOWS]
    original = transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM2, dtype=torch.float32)
    yield ["`quantize`", "Perplexity"]
    yield ["the original, in transformers, float32", _perplexity(lambda ids: original(ids).logits, windows)]
    for recipe in arguments.recipes or ("None", *CONVERSIONS):
        quantize = None if recipe == "None" else recipe
        llm = scaledmm.from_pretrained(
            models.SMOLLM2, quantize=quantize, threads=arguments.threads, head=arguments.head
        )
        yield [f"`{recipe}`", _perplexity(llm, windows)]


@torch.inference_mode()
def _perplexity(model, windows):
    losses = [torch.nn.functional.cross_entropy(model(window[None])[0, :-1], window[1:]) for window in windows]
    return f"{torch.stack(losses).mean().exp():.2f}"
