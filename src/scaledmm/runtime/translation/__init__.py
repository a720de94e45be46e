"""Generating from a source, with an encoder-decoder. The loop and its options are those of a causal model."""
