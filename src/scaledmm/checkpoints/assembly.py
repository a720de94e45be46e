"""A checkpoint as a module that can be exported: transformers' architecture with our linears in it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm.checkpoints import architectures, attention, linears
from scaledmm.checkpoints.dialects import read_quantisation
from scaledmm.checkpoints.dialects.quantisation import SchemeOf
from scaledmm.checkpoints.schemes import CONVERSIONS
from scaledmm.checkpoints.stored import Lazy, Tensors
from scaledmm.core.dtypes import HIGH_PRECISION
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError, UnsupportedProgramError

_HEAD, _EMBEDDING = "lm_head", "model.embed_tokens"
_LARGEST_CACHE = 4 << 30  # in bytes; it shortens the longest contexts
_LONGEST_CONTEXT = 1 << 17


class Step(torch.nn.Module):
    """Takes the tokens that follow the first `position` ones, and returns logits for those at the indices `wanted`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.lm_head, self.dtype, self.vocabulary = (
            model.model,
            model.lm_head,
            dtype,
            model.config.vocab_size,
        )
        layers = [layer.self_attn for layer in self.model.layers]
        token_bytes = 2 * dtype.itemsize * model.config.num_key_value_heads * sum(layer.head_dim for layer in layers)
        self.context = min(model.config.max_position_embeddings, _LARGEST_CACHE // token_bytes, _LONGEST_CONTEXT)
        self.model.rotary_emb = attention.Angles(self.model.rotary_emb, self.context, dtype)

    def forward(self, input_ids: Tensor, position: Tensor, wanted: Tensor) -> Tensor:
        with attention.rotation_deferred(self.model):
            hidden = self.model(
                inputs_embeds=self.model.embed_tokens(input_ids).to(self.dtype),
                position_ids=position,  # only our attention reads it
                use_cache=False,
                return_dict=True,
            ).last_hidden_state
        return self.lm_head(hidden.index_select(0, wanted)).float()


@dataclass(frozen=True)
class Assembly:
    step: Step  # without its tensors
    tensors: dict[str, Lazy]  # by their names in `step`

    def filled(self, make: Callable[[Lazy], Tensor]) -> Step:
        """The module, holding `make` of each tensor. Tied tensors stay one."""
        make = functools.cache(make)
        for name, tensor in self.tensors.items():
            owner, _, attribute = name.rpartition(".")
            module = self.step.get_submodule(owner)
            delattr(module, attribute)
            module.register_buffer(attribute, make(tensor))
        return self.step


def assemble(folder: Path, quantize: str | None, dtype_name: str | None) -> Assembly:
    """Checks the config against every tensor's name, type and shape. It reads no weight."""
    config = Fields.read(folder / "config.json")
    architectures.refuse_unsupported(config)
    quantisation = read_quantisation(folder, config)
    if quantisation and quantisation.cache:
        raise UnsupportedProgramError(f"{folder}: scaledmm does not run quantised KV caches")
    scheme_of = quantisation.scheme_of if quantisation else None
    if scheme_of and quantize:
        raise InputError(f"{folder} is quantised already; quantize applies only to an ordinary checkpoint")
    tensors = Tensors(folder)
    model = architectures.build(config, len(tensors))
    reader = _Reader(tensors, scheme_of or (lambda _: None), quantize, _dtype(config, dtype_name), model.config)
    found = reader.read(model)
    tensors.check_all_used()
    return Assembly(Step(model, reader.dtype), found)


def _dtype(config: Fields, given: str | None) -> torch.dtype:
    key = "dtype" if config.values.get("dtype") else "torch_dtype"
    name = given or config.get(key, str, default="float32")
    if name not in [dtype.name for dtype in HIGH_PRECISION]:
        raise config.unsupported(key, "a model in this type", "pass dtype=torch.float32")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@dataclass(frozen=True)
class _Reader:
    tensors: Tensors
    scheme_of: SchemeOf
    quantize: str | None
    dtype: torch.dtype
    config: Any

    def read(self, model: Any) -> dict[str, Lazy]:
        """Replaces the model's linears, and returns every tensor that it needs."""
        found: dict[str, Lazy] = {}
        for name, module in list(model.named_modules()):
            own = {key: tuple(tensor.shape) for key, tensor in module.named_parameters(recurse=False)}
            if isinstance(module, torch.nn.Linear):
                layer = self._linear(name, *own.pop("weight"))
                model.set_submodule(name, layer.module)
                found |= {f"{name}.{key}": tensor for key, tensor in layer.tensors.items()}
            for key, shape in own.items():
                tensor = self._unquantised(name, key, shape)
                found[f"{name}.{key}"] = tensor if name == _EMBEDDING else tensor.to(self.dtype)
        return found

    def _linear(self, name: str, n: int, k: int) -> linears.Layer:
        if scheme := self.scheme_of(name):
            return linears.stored(self.tensors, name, n, k, scheme)
        weight = self._unquantised(name, "weight", (n, k))
        if self.quantize and name != _HEAD:
            return linears.quantised(weight, name, CONVERSIONS[self.quantize])
        return linears.unquantised(weight, self.dtype)

    def _unquantised(self, layer: str, key: str, shape: tuple[int, ...]) -> Lazy:
        """Of two tied weights, either may be the one that is stored."""
        partner = {_HEAD: _EMBEDDING, _EMBEDDING: _HEAD}.get(layer) if self.config.tie_word_embeddings else None
        if f"{layer}.{key}" not in self.tensors and f"{partner}.{key}" in self.tensors:
            layer = str(partner)
        return self.tensors.take(f"{layer}.{key}", HIGH_PRECISION, shape)
