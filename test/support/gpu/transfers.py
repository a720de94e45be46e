"""Moves tensors to a GPU by plain copies, which need none of PyTorch's kernels."""

import torch


def moved(value, device="cuda"):
    """A tensor, or a module's buffers."""
    if isinstance(value, torch.nn.Module):
        return value._apply(lambda tensor: moved(tensor, device))
    return value.view(torch.uint8).to(device).view(value.dtype) if value.itemsize == 1 else value.to(device)
