"""Puts the linears that a tool has quantised into a model that transformers has loaded without them."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scaledmm.checkpoints.files.sources import weight_files
from scaledmm.checkpoints.files.stored import Tensors, as_lazy
from scaledmm.checkpoints.models.layers import stored_linears
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.rules import RULES, Method
from scaledmm.quantisation import linears


class StoredLinear(nn.Module):
    weight = None  # T5 casts its activations to the type of a weight that it finds

    def __init__(self, layer: linears.Layer, bias: Tensor | None) -> None:
        super().__init__()
        self.product = layer.module
        for name, tensor in ({key: x.load() for key, x in layer.tensors.items()} | {"bias": bias}).items():
            delattr(self.product, name)
            self.product.register_buffer(name, None if tensor is None else tensor.detach())

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _stored_names(model: Any, tensors: Collection[str]) -> dict[str, str]:
    """Of the linears that the checkpoint holds. It may have been saved with a head, or without."""
    owners, prefix = {name.rpartition(".")[0] for name in tensors}, f"{model.base_model_prefix}."
    names = (name for name, module in model.named_modules() if type(module) is nn.Linear)
    spellings = ((name, each) for name in names for each in (name.removeprefix(prefix), prefix + name, name))
    return {name: each for name, each in spellings if each in owners}


def fill(model: Any, folder: Path, quantisation: Quantisation) -> list[str]:
    """Gives the names of the weights that it has replaced."""
    if quantisation.cache:
        raise UnsupportedProgramError(f"{folder} has a quantised KV cache, which only a causal model's generating has")
    tensors, replaced = Tensors(folder), {}
    for name, stored in _stored_names(model, list(tensors)).items():
        if scheme := quantisation.scheme_of(stored):
            rule, linear = RULES[scheme.rule] if scheme.rule else None, model.get_submodule(name)
            if rule and rule.scale.block_rows is None and rule.method is not Method.STATIC:
                raise UnsupportedProgramError(
                    f"{folder} finds one scale for all the activations of a call, so a text's result would depend on "
                    "its batch; use the checkpoint that it was made from, with quantize"
                )
            layer = stored_linears.stored(tensors, stored, linear.out_features, linear.in_features, scheme)
            model.set_submodule(name, StoredLinear(layer, linear.bias))
            replaced[stored] = f"{name}.weight"
    types = {name: tensor.dtype for path in weight_files(folder) for name, tensor in as_lazy(path).items()}
    for name, dtype in types.items():  # transformers would take such elements for the values themselves
        if dtype.itemsize == 1 and dtype != torch.bool and name.rpartition(".")[0] not in replaced:
            raise UnsupportedProgramError(f"{folder} stores {name} as {dtype}, but its config quantises no such linear")
    return list(replaced.values())
