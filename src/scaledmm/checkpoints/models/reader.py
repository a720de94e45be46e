"""Finds the checkpoint's tensors for each module of a model, and puts our linears and experts in place of its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.models import skeleton
from scaledmm.checkpoints.models.configs import ModelConfig
from scaledmm.checkpoints.models.layers import stored_linears
from scaledmm.checkpoints.models.layers.attention import KVCache
from scaledmm.checkpoints.models.layers.experts import ExpertsReader
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.quantisation import calibration, linears
from scaledmm.quantisation.conversions import INT8_HEAD
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.plans import Plan

_HEAD, _EMBEDDING = "lm_head", "model.embed_tokens"
# What `model.` and `lm_head` become within a wrapper: as it is published, and as transformers names it now.
_WRAPPED = (("language_model.model.", "language_model.lm_head"), ("model.language_model.", "lm_head"))
# `quantize` leaves the head, and the small linears that choose experts or open gates, as the tools do.
SPARED = re.compile(r"lm_head|.*\.(gate|router|router\.proj|shared_expert_gate|in_proj_[ab])")


@dataclass(frozen=True)
class Reader:
    """Names are those of the model's modules, unless they are said to be stored."""

    model: Any
    config: ModelConfig
    tensors: Tensors
    quantisation: Quantisation | None
    plan: Plan
    dtype: torch.dtype
    head: str | None
    calibrated: Mapping[str, Lazy]
    ordinary: dict[str, calibration.Layer] = field(default_factory=dict)  # those that were read

    def read(self) -> dict[str, Lazy]:
        """Every stored tensor that the model needs, by its name there."""
        found: dict[str, Lazy] = {}
        persistent = self.model.state_dict()
        for name, module in list(self.model.named_modules()):
            own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
            own = {key: tensor for key, tensor in own.items() if f"{name}.{key}" in persistent}
            tensors: dict[str, Lazy] = {}
            if type(module) is torch.nn.Linear:  # a subclass, such as a router, has a forward of its own
                shape = own.pop("weight").shape
                layer = self._head if name == _HEAD else self.linear(name, *shape)
                self.model.set_submodule(name, layer.module)
                tensors = layer.tensors
            elif skeleton.is_experts(module):
                experts, tensors = ExpertsReader(self, name, module).read()
                self.model.set_submodule(name, experts)
                own = {}
            elif isinstance(module, KVCache):
                tensors = self._cache_scales(name, module)
            elif type(module) is torch.nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding"):
                embedding, tensors = self._embedding(name, own.pop("weight").shape)
                self.model.set_submodule(name, _with_scaling(embedding, module))
            for key, like in own.items():
                wide = skeleton.stays_float32(self.model, f"{name}.{key}", self.dtype)
                tensors[key] = self.unquantised(f"{name}.{key}", like.shape).to(torch.float32 if wide else like.dtype)
            found |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        return found

    def linear(self, name: str, n: int, k: int) -> linears.Layer:
        int8_head = name == _HEAD and self.head is not None
        if scheme := self.scheme_of(name):
            if int8_head:
                raise InputError("this checkpoint's head is quantised already; leave the option head out")
            return stored_linears.stored(self.tensors, self.stored(name), n, k, scheme)
        is_spared = bool(SPARED.fullmatch(name))
        usual = INT8_HEAD if int8_head else None if is_spared else self.plan.usual
        weight, conversion = self.unquantised(f"{name}.weight", (n, k)), self.plan.conversion_of(name, usual, is_spared)
        # Calibration leaves the head alone, since an embedding may read the same weight.
        self.ordinary[name] = calibration.Layer(weight, conversion, is_calibrated=name != _HEAD)
        if conversion is None:
            return linears.unquantised(weight, self.dtype)
        return linears.quantised(weight, name, conversion, {} if name == _HEAD else self.calibrated)

    @functools.cached_property
    def _head(self) -> linears.Layer:
        return self.linear(_HEAD, *self.model.get_submodule(_HEAD).weight.shape)

    def _embedding(self, name: str, shape: tuple[int, ...]) -> tuple[Embedding, dict[str, Lazy]]:
        """A tied one takes the head's tensors, so that both are stored once."""
        weight = self.unquantised(f"{name}.weight", shape)
        if self.stored(f"{name}.weight") in self._tied and not self.scheme_of(_HEAD):
            # Some checkpoints store both. As in transformers, those are tied only if they are equal.
            other = self.unquantised(f"{_HEAD}.weight", shape)
            if other is weight or torch.equal(other.load(), weight.load()):
                shared = {key: tensor for key, tensor in self._head.tensors.items() if key in Embedding.__annotations__}
                conversion = self.ordinary[_HEAD].conversion
                return Embedding(conversion.format if conversion else None, self.dtype), shared
        return Embedding(None, self.dtype), linears.unquantised(weight, self.dtype).tensors

    def scheme_of(self, name: str) -> Scheme | None:
        """A config spells a layer as it is stored, or as transformers did. Where that matters, the tensors tell."""
        if self.quantisation is None:
            return None
        stored = self.stored(name)
        spellings = [stored, name, *(_within(wrapper, name) for wrapper in _WRAPPED if self.config.wrapped)]
        schemes = [self.quantisation.scheme_of(spelling) for spelling in dict.fromkeys(spellings)]
        if all(schemes):
            return schemes[0]
        return next((scheme for scheme in schemes if scheme and f"{stored}.{scheme.scales}" in self.tensors), None)

    def unquantised(self, name: str, shape: tuple[int, ...]) -> Lazy:
        """Of two tied weights, either may be the one that is stored."""
        stored, tied = self.stored(name), self._tied
        if stored in tied and stored not in self.tensors:
            stored = next((partner for partner in tied if partner in self.tensors), stored)
        return self.tensors.take(stored, HIGH_PRECISION, tuple(shape))

    def stored(self, name: str) -> str:
        wrapper, parts = self._spelling
        name = ".".join(parts.get(part, part) for part in name.split("."))
        return _within(wrapper, name) if wrapper else name

    @functools.cached_property
    def _spelling(self) -> tuple[tuple[str, str] | None, dict[str, str]]:
        """Which of its spellings this checkpoint has."""
        wrappers = [wrapper for wrapper in _WRAPPED if _within(wrapper, f"{_EMBEDDING}.weight") in self.tensors]
        used = {part for name in self.tensors for part in name.split(".")}
        parts = {part: stored for part, stored in self.config.architecture.stored_names.items() if stored in used}
        return next(iter(wrappers), None), parts

    @functools.cached_property
    def _tied(self) -> list[str]:
        """The stored names of the head's and the embedding's weights, if they are one."""
        pairs = (self.model._tied_weights_keys or {}).items() if self.config.tied else ()
        return [self.stored(name) for pair in pairs for name in pair]

    def _cache_scales(self, name: str, cache: KVCache) -> dict[str, Lazy]:
        scheme = self.quantisation and self.quantisation.cache
        if not scheme:
            return {}
        scales = scheme.scales(self.tensors, self.stored(name.removesuffix(".kv_cache")))
        cache.dtype = torch.float8_e4m3fn
        return {"scales": Lazy.of(torch.cat(scales))}


def _with_scaling(embedding: Embedding, original: torch.nn.Module) -> Embedding:
    """Gemma multiplies the rows by a factor, which it first rounds to their type."""
    if isinstance(factor := getattr(original, "embed_scale", None), torch.Tensor):
        embedding.register_buffer("embed_scale", factor.to(embedding.dtype), persistent=False)
        embedding.register_forward_hook(lambda module, _, rows: rows * module.embed_scale)
    return embedding


def _within(wrapper: tuple[str, str], name: str) -> str:
    body, head = wrapper
    return body + name.removeprefix("model.") if name.startswith("model.") else name.replace(_HEAD, head, 1)
