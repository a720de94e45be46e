"""The ops that have kernels: their registry, and each one's description."""
