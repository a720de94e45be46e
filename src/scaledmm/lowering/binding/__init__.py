"""Binds described ops to their kernels, and weights to IREE's parameters."""
