"""Which device a piece of a graph runs on. The compiler itself sees only CPU tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from scaledmm import targets
from scaledmm.errors import DeviceError
from scaledmm.runtime import resident

_CPU = torch.device("cpu")


def of_node(node: Node) -> set[torch.device]:
    """Of the tensors that it gives and takes. Any device may take a CPU's 0-d tensor, as it would a number."""
    taken = [value for source in node.all_input_nodes for value in _tensors(source) if value.dim() or not value.is_cpu]
    return {value.device for value in (*_tensors(node), *taken)}


def _tensors(node: Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """None if there is a target for it."""
    if device.type not in ("cpu", "cuda"):
        return f"it handles a tensor on {device}"
    try:
        target_for(device, targets.resolve("cpu"))
    except DeviceError as error:
        return str(error)
    return None


def target_for(device: torch.device, asked: targets.Target) -> targets.Target:
    """A GPU's tensors stay on that GPU. The target that the user asked for counts only if it is that vendor's."""
    if device == _CPU or asked.backend == resident.torch_backend():
        return asked
    return targets.resolve(resident.torch_backend(), device.index)


def move_to_cpu(graph: Graph) -> None:
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_cpu)
        if "val" in node.meta:
            node.meta["val"] = map_aggregate(node.meta["val"], _on_cpu)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, FakeTensor) and value.device != _CPU:
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_CPU)
    return _CPU if isinstance(value, torch.device) else value
