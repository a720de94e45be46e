"""Tuned CPU kernels, written as dispatches on the typed builder."""
