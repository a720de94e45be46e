"""A checkpoint's model as transformers builds it, with no weights yet, and a cache in each layer that needs one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from scaledmm.checkpoints.models.configs import ModelConfig, refusals_explained
from scaledmm.checkpoints.models.layers import attention, deepseek_v4, latent, llama4, recurrences, rotation, sparse

# By class, the modules that transformers has no interface for, and what takes their place.
_REPLACEMENTS: dict[str, Callable[[Any], torch.nn.Module]] = {
    **dict.fromkeys(("DeepseekV3Attention", "DeepseekV32Attention"), latent.Attention),
    "DeepseekV32Indexer": functools.partial(sparse.TokenIndexer, interleaved=False),
    "DeepseekV4Attention": deepseek_v4.Attention,
    "GlmMoeDsaAttention": functools.partial(latent.Attention, shares_choices=True),
    "GlmMoeDsaIndexer": functools.partial(sparse.TokenIndexer, interleaved=True),
    "Llama4TextAttention": llama4.Attention,
    "Llama4TextMoe": llama4.Mixture,
    "MiniMaxM3VLIndexer": sparse.BlockIndexer,
    "NemotronHMamba2Mixer": recurrences.Mamba2,
    **dict.fromkeys(("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), recurrences.DeltaNet),
    "Qwen3NextGatedDeltaNet": recurrences.InterleavedDeltaNet,
}


class _TextOnly(torch.nn.Module):
    """The language model of a wrapper, where transformers has no class for it alone."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self.model, self.lm_head = wrapper.get_decoder(), wrapper.get_output_embeddings()
        self._tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
        self._keep_in_fp32_modules = wrapper._keep_in_fp32_modules
        self._keep_in_fp32_modules_strict = wrapper._keep_in_fp32_modules_strict

    @property
    def base_model(self) -> Any:
        return self.model

    def get_output_embeddings(self) -> Any:
        return self.lm_head

    def forward(self, **inputs: Any) -> Any:
        return SimpleNamespace(logits=self.lm_head(self.model(**inputs).last_hidden_state))


def original(config: ModelConfig, dtype: torch.dtype) -> Any:
    """On the meta device, the model that the checkpoint was saved from, with the wrapper if it has one."""
    return _on_meta(config.whole_class, config.whole, config, dtype)


def build(config: ModelConfig, dtype: torch.dtype, whole: Any = None) -> Any:
    """Its tensors are on the meta device, but for the buffers that no checkpoint holds. It uses up `whole`."""
    if config.wrapped and (own_class := config.architecture.model_class):
        model = _on_meta(own_class, config.parsed, config, dtype)
    else:
        model = whole or original(config, dtype)
        model = _TextOnly(model) if config.wrapped else model
    with refusals_explained(config.fields):
        for name, module in list(model.named_modules()):
            if replacement := _REPLACEMENTS.get(type(module).__name__):
                model.set_submodule(name, replacement(module))
        _survey(model)
        _fill_computed_buffers(model)
    return model


def _on_meta(class_name: str, parsed: Any, config: ModelConfig, dtype: torch.dtype) -> Any:
    choices = {"attn_implementation": attention.NAME, "experts_implementation": "eager"}
    with refusals_explained(config.fields), torch.device("meta"):
        return (
            getattr(transformers, class_name)._from_config(parsed, dtype=dtype, **choices).eval().requires_grad_(False)
        )


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it follows transformers' interface for experts."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def stays_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether transformers would load this tensor in float32, into a model of another type."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return any(re.search(pattern, name) for pattern in patterns)


def _survey(model: Any) -> None:
    """One run on shapes alone, in which each attention notes the cache that it needs."""
    for module in filter(is_experts, model.modules()):
        module.forward = lambda hidden_states, *_, **__: hidden_states  # theirs depends on the data
    ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    model(input_ids=ids, position_ids=ids, use_cache=False, places=None)


def _fill_computed_buffers(model: Any) -> None:
    """As transformers' loader does."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        if name not in stored and not rotation.is_rotary(module := model.get_submodule(owner)):
            module.register_buffer(attribute, torch.zeros_like(buffer, device="cpu"), persistent=False)
            model.base_model._init_weights(module)
