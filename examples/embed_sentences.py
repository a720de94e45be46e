"""From a name on the hub to embeddings, and to a folder that gives them without torch."""

import scaledmm

model = scaledmm.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", quantize="mxint8a8")
embeddings = model.embed(["A cat sleeps.", "A kitten naps.", "Rates rose."])
print(embeddings @ embeddings[0])  # how similar each sentence is to the first
model.save("minilm")  # for scaledmm.load, scaledmm embed and scaledmm serve
