"""Which operations go to IREE, and why each of the others stays in PyTorch."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from scaledmm.core import views
from scaledmm.dynamo import devices
from scaledmm.formats.dtypes import F64, TORCH_DTYPES
from scaledmm.ops import registry

# What stands between the matmuls of a quantised model. PyTorch has faster kernels than IREE for most of the rest.
_OPS = (views.SAME_ORDER | views.PERMUTATIONS).union(
    """choose_scale_float8 quantise sym_size
    expand select slice split split_with_sizes
    _to_copy cat constant_pad_nd copy select_scatter slice_scatter stack where masked_fill
    full full_like ones ones_like scalar_tensor zeros zeros_like new_zeros
    abs add ceil clamp clamp_max clamp_min div floor maximum minimum mul neg reciprocal rsub sub
    exp exp2 gelu log2 pow relu rsqrt sigmoid silu sqrt tanh amax amin mean sum
    eq ge gt le lt ne isinf isnan logical_and logical_not logical_or
    bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__ __lshift__ __rshift__""".split()  # noqa: SIM905
)
_TUNED_ON_CPUS = frozenset({"scaled_dot_product_attention", "convolution", "bmm", "layer_norm", "_softmax"})
_NAMESPACES = ("aten", "torchao", "scaledmm")
_SIZE_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_DTYPES = frozenset(getattr(torch, dtype.name) for dtype in TORCH_DTYPES if dtype != F64)


def obstacle(node: Node) -> str | None:
    """None if IREE can take the operation."""
    target = node.target
    if target in _SIZE_ARITHMETIC and isinstance(node.meta.get("val"), (int, torch.SymInt)):
        return None
    if not isinstance(target, torch._ops.OpOverload):
        return "it is no tensor operation"
    if "c10d" in target.namespace:
        return "it is a collective"
    if not registry.of_target(target) and (
        target.namespace not in _NAMESPACES or target._opname not in _OPS | _TUNED_ON_CPUS
    ):
        return "it is not among the operations that go to IREE"
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    for tensor in (value for value in values if isinstance(value, torch.Tensor)):
        if tensor.layout != torch.strided or tensor.dtype not in _DTYPES:
            return f"it handles a {tensor.layout} {tensor.dtype} tensor".replace("torch.", "")
        if free_unbacked_symbols(tensor):
            return "a size depends on data"
    places = devices.of_node(node)
    if len(places) > 1:
        return "its tensors are on different devices"
    if target._opname in _TUNED_ON_CPUS and any(place.type != "cpu" for place in places):
        return "PyTorch's kernel is the faster on a GPU"
    return next(map(devices.obstacle, places), None)
