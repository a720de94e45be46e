"""Kernels for CUDA and ROCm GPUs."""
