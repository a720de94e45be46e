"""Quantises the layers of any module. Nothing here knows of transformers."""
