"""Generating text with a compiled checkpoint."""
