"""From all-MiniLM-L6-v2 on the hub to a folder that embeds sentences without torch.

python examples/embed_sentences.py build minilm
python examples/embed_sentences.py embed minilm "A cat sleeps." "A kitten naps." "Rates rose."
"""

import sys
from pathlib import Path

import numpy as np
import scaledmm
import tokenizers

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build(folder):
    import torch
    import transformers
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.AutoModel.from_pretrained(NAME, dtype=torch.bfloat16)

        def forward(self, ids, mask):
            tokens = self.encoder(ids, mask).last_hidden_state.float()
            return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1))

    embedder = Embedder().eval().requires_grad_(False)
    with scaledmm.emulate():  # without it, torchao asks for a GPU
        quantize_(embedder.encoder.encoder, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    example = torch.ones(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    scaledmm.compile(embedder, example, dynamic_shapes=(sizes, sizes)).save(folder)
    tokenizers.Tokenizer.from_pretrained(NAME).save(str(folder / "tokenizer.json"))


def embed(folder, *sentences):
    """Prints how similar each sentence is to the first."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
    embeddings = scaledmm.load(folder)(ids, mask)
    for sentence, similarity in zip(sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    {"build": build, "embed": embed}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
