"""Finds the checkpoint's tensors for each module of a model, and puts our linears and experts in place of its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.models import skeleton
from scaledmm.checkpoints.models.configs import ModelConfig
from scaledmm.checkpoints.models.layers import experts, stored_linears
from scaledmm.checkpoints.models.layers.attention import KVCache
from scaledmm.checkpoints.models.names import HEAD, Names
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import HIGH_PRECISION, I32, I64
from scaledmm.quantisation import calibration, linears
from scaledmm.quantisation.conversions import int8_head
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.plans import Plan

# `quantize` leaves the head, and the small linears that choose experts or tokens or open gates, as the tools do.
SPARED = re.compile(
    r"lm_head|.*\.(gate|router|router\.proj|shared_expert_gate|in_proj_(a|b|ba)|g_proj|(compressor|indexer)\..*)"
)


class _Halves(torch.nn.ModuleList):
    """A linear that is stored as two, each with its own scales."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([half(x) for half in self], -1)


@dataclass(frozen=True)
class Reader:
    """Names are those of the model's modules, unless they are said to be stored."""

    model: Any
    config: ModelConfig
    tensors: Tensors
    names: Names
    quantisation: Quantisation | None
    plan: Plan
    dtype: torch.dtype
    head: str | None
    calibrated: Mapping[str, Lazy]
    ordinary: dict[str, calibration.Layer] = field(default_factory=dict)  # those that were read
    rearranged: set[str] = field(default_factory=set)  # those of them that are not stored as a linear's weight

    def read(self) -> dict[str, Lazy]:
        """Every stored tensor that the model needs, by its name there."""
        found: dict[str, Lazy] = {}
        self._split_joined_linears()
        persistent = self.model.state_dict()
        for name, module in list(self.model.named_modules()):
            own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
            own = {key: tensor for key, tensor in own.items() if f"{name}.{key}" in persistent}
            tensors: dict[str, Lazy] = {}
            if type(module) in (torch.nn.Linear, Conv1D):  # a subclass, such as a router, has a forward of its own
                weight, is_transposed = own.pop("weight"), type(module) is Conv1D
                n, k = (weight.T if is_transposed else weight).shape
                layer = self._head if name == HEAD else self.linear(name, n, k, is_transposed)
                self.model.set_submodule(name, layer.module)
                tensors = layer.tensors
            elif skeleton.is_experts(module):
                replacement, tensors = experts.read(self, name, module)
                self.model.set_submodule(name, replacement)
                own = {}
            elif hasattr(module, "read_from"):
                tensors = module.read_from(self, name)
            elif isinstance(module, KVCache):
                tensors = self._cache_scales(name, module)
            elif type(module) is torch.nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding"):
                embedding, tensors = self._embedding(name, own.pop("weight").shape)
                self.model.set_submodule(name, _with_scaling(embedding, module))
            tensors |= {key: self._like(f"{name}.{key}", like) for key, like in own.items()}
            found |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        return found

    def _split_joined_linears(self) -> None:
        for name, module in list(self.model.named_modules()):
            if type(module) is torch.nn.Linear and self.names.has(f"{name}.0"):
                sizes = module.in_features, module.out_features // 2, module.bias is not None
                self.model.set_submodule(name, _Halves(torch.nn.Linear(*sizes, "meta", self.dtype) for _ in range(2)))

    def _like(self, name: str, like: torch.Tensor) -> Lazy:
        if not like.is_floating_point():
            return self.tensors.take(self.stored(name), (I64, I32), tuple(like.shape)).to(like.dtype)
        wide = skeleton.stays_float32(self.model, name, self.dtype)
        return self.unquantised(name, like.shape).to(torch.float32 if wide else like.dtype)

    def linear(self, name: str, n: int, k: int, is_transposed: bool = False) -> linears.Layer:
        """No tool quantises a weight that is stored transposed, as GPT-2's are."""
        is_int8_head = name == HEAD and self.head is not None
        if not is_transposed and (scheme := self.scheme_of(name)):
            if is_int8_head:
                raise InputError("this checkpoint's head is quantised already; leave the option head out")
            return stored_linears.stored(self.tensors, self.stored(name), n, k, scheme)
        is_spared = bool(SPARED.fullmatch(name))
        usual = int8_head(self.plan.usual) if is_int8_head else None if is_spared else self.plan.usual
        conversion = self.plan.conversion_of(name, usual, is_spared)
        weight = self.unquantised(f"{name}.weight", (k, n) if is_transposed else (n, k))
        weight = weight.map(lambda stored: stored.T.contiguous()) if is_transposed else weight
        if is_transposed or self.names.is_rearranged(f"{name}.weight"):
            self.rearranged.add(name)
        # Calibration leaves the head alone, since an embedding may read the same weight.
        self.ordinary[name] = calibration.Layer(weight, conversion, is_calibrated=name != HEAD)
        if conversion is None:
            return linears.unquantised(weight, self.dtype)
        return linears.quantised(weight, name, conversion, {} if name == HEAD else self.calibrated)

    @functools.cached_property
    def _head(self) -> linears.Layer:
        return self.linear(HEAD, *self.model.get_submodule(HEAD).weight.shape)

    def _embedding(self, name: str, shape: tuple[int, ...]) -> tuple[Embedding, dict[str, Lazy]]:
        """A tied one takes the head's tensors, so that both are stored once."""
        weight = self.unquantised(f"{name}.weight", shape)
        if self.stored(f"{name}.weight") in self._tied and not self.scheme_of(HEAD):
            # Some checkpoints store both. As in transformers, those are tied only if they are equal.
            other = self.unquantised(f"{HEAD}.weight", shape)
            if other is weight or torch.equal(other.load(), weight.load()):
                shared = {key: tensor for key, tensor in self._head.tensors.items() if key in Embedding.__annotations__}
                conversion = self.ordinary[HEAD].conversion
                return Embedding(conversion.format if conversion else None, self.dtype), shared
        return Embedding(None, self.dtype), linears.unquantised(weight, self.dtype).tensors

    def scheme_of(self, name: str) -> Scheme | None:
        """A config may spell a layer in several ways, and need not list a spared one. There the tensors tell."""
        if self.quantisation is None:
            return None
        stored = self.stored(name)
        spellings = [stored, name, self.names.in_whole(name), *[f"language_model.{name}"] * self.config.wrapped]
        schemes = [self.quantisation.scheme_of(spelling) for spelling in dict.fromkeys(spellings)]
        is_required = all(schemes) and (name == HEAD or not SPARED.fullmatch(name))
        fitting = (each for each in schemes if each and each.scales_of(stored, self.tensors) in self.tensors)
        return next(fitting, schemes[0] if is_required else None)

    def unquantised(self, name: str, shape: tuple[int, ...]) -> Lazy:
        """Of two tied weights, either may be the one that is stored."""
        stored, tied = self.stored(name), self._tied
        if stored in tied and stored not in self.tensors:
            stored = next((partner for partner in tied if partner in self.tensors), stored)
        return self.tensors.take(stored, HIGH_PRECISION, tuple(shape))

    def stored(self, name: str) -> str:
        return self.names.stored(name)

    @functools.cached_property
    def _tied(self) -> list[str]:
        """The stored names of the head's and the embedding's weights, if they are one."""
        pairs = (self.model._tied_weights_keys or {}).items() if self.config.tied else ()
        return [self.stored(name) for pair in pairs for name in pair]

    def _cache_scales(self, name: str, cache: KVCache) -> dict[str, Lazy]:
        scheme = self.quantisation and self.quantisation.cache
        if not scheme:
            return {}
        keys, values = scheme.scales(self.tensors, self.stored(name.removesuffix(".kv_cache")))
        cache.dtype = torch.float8_e4m3fn
        return {"scales": Lazy.of(torch.cat([keys, keys if cache.is_latent else values]))}


def _with_scaling(embedding: Embedding, original: torch.nn.Module) -> Embedding:
    """Gemma multiplies the rows by a factor, which it first rounds to their type."""
    if isinstance(factor := getattr(original, "embed_scale", None), torch.Tensor):
        embedding.register_buffer("embed_scale", factor.to(embedding.dtype), persistent=False)
        embedding.register_forward_hook(lambda module, _, rows: rows * module.embed_scale)
    return embedding
