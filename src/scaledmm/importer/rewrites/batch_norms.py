"""Brings a batch norm into the form that a convolution's kernel takes in."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from scaledmm.importer.graphs.editing import Inserter, aten, example, named_arguments, replace_keeping_strides

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def split_batch_norms(graph: Graph) -> None:
    """Outside training, one is a product and a sum in float32, as in eager. Their constants can then be folded."""
    for node in list(graph.nodes):
        if node.target not in (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default):
            continue
        given, is_whole = named_arguments(node), node.target is aten.batch_norm.default
        results = [node] if is_whole else [user for user in node.users if user.users]
        is_plain = is_whole or all(user.target is operator.getitem and user.args[1] == 0 for user in results)
        if is_plain and not given.get("training") and example(given["input"]).dtype in _FLOATS:
            normalised = _normalised(Inserter(node), **given)
            for result in results:
                replace_keeping_strides(result, normalised)


def _normalised(insert: Inserter, input: Node, running_mean: Node, running_var: Node, eps: float, **rest: Any) -> Node:
    def cast(x: Node, dtype: torch.dtype = torch.float32) -> Node:
        return x if example(x).dtype == dtype else insert(aten._to_copy.default, x, dtype=dtype)

    factor = insert(aten.rsqrt.default, insert(aten.add.Tensor, cast(running_var), eps))
    factor = insert(aten.mul.Tensor, factor, cast(rest["weight"])) if rest["weight"] else factor
    shift = insert(aten.neg.default, insert(aten.mul.Tensor, cast(running_mean), factor))
    shift = insert(aten.add.Tensor, shift, cast(rest["bias"])) if rest["bias"] else shift
    factor, shift = (insert(aten.view.default, x, [-1, *[1] * (example(input).dim() - 2)]) for x in (factor, shift))
    return cast(insert(aten.add.Tensor, insert(aten.mul.Tensor, cast(input), factor), shift), example(input).dtype)
