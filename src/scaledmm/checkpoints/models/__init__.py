"""transformers' models, rebuilt from a checkpoint so that they can be exported."""
