"""A checkpoint's model as transformers builds it, with no weights yet, and a cache in each layer that needs one."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from scaledmm.checkpoints.models.configs import ModelConfig, refusals_explained
from scaledmm.checkpoints.models.layers import attention, delta_net, rotation


def build(config: ModelConfig, dtype: torch.dtype) -> Any:
    """Its tensors are on the meta device, but for the buffers that no checkpoint holds."""
    model_class = getattr(transformers, config.architecture.model_class)
    with refusals_explained(config.fields):
        with torch.device("meta"):
            choices = {"attn_implementation": attention.NAME, "experts_implementation": "eager"}
            model = model_class._from_config(config.parsed, dtype=dtype, **choices).eval().requires_grad_(False)
        for name, module in list(model.named_modules()):
            if type(module).__name__ in delta_net.REPLACES:
                model.set_submodule(name, delta_net.DeltaNet(module))
        _survey(model)
        _fill_computed_buffers(model)
    return model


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
