"""A checkpoint's architecture, as transformers builds it, with no weights yet."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers

from scaledmm.checkpoints import attention
from scaledmm.core.fields import Fields
from scaledmm.errors import Error, InputError

# By `model_type`. In each, attention is causal with rotary positions, and the logits are the head's result.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change their angles with the length of the text
_EXPERTS = dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "mixtures of experts")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_LARGEST_SIZE = 1 << 24
# With these, transformers could fetch and run code, or quantise in its own way.
_WITHHELD = ("attn_implementation", "auto_map", "quantization_config", "compression_config", "experts_implementation")


def refuse_unsupported(config: Fields) -> None:
    config.refuse(_EXPERTS)
    kind = config.get("model_type", str)
    if kind not in ARCHITECTURES:
        suggestion = f"it runs {', '.join(ARCHITECTURES)}, and any module through scaledmm.compile"
        raise config.unsupported("model_type", "this architecture from a checkpoint", suggestion)
    if config.items("architectures", str, default=[]) not in ([], [ARCHITECTURES[kind]]):
        raise config.unsupported("architectures", f"other {kind} models than {ARCHITECTURES[kind]}, nor their code")
    if kind == "mistral":  # transformers takes such a config for another architecture
        config.refuse({"layer_types": "Ministral"})
    if not config.get("is_causal", bool, default=True):
        raise config.unsupported("is_causal", "attention that is not causal")


def build(config: Fields, tensor_count: int) -> Any:
    """The model on the meta device, but for its rotary frequencies, which no checkpoint holds."""
    limits = dict.fromkeys(_SIZES, _LARGEST_SIZE) | {"num_hidden_layers": tensor_count, "sliding_window": 2**62}
    for key, limit in (limits | {"max_position_embeddings": 2**62}).items():
        if not 0 < (size := config.get(key, int, default=1)) <= limit:
            raise config.invalid(key, f"is {size}, but must be from 1 to {limit}")
    architecture = getattr(transformers, ARCHITECTURES[config.get("model_type", str)])
    values = {key: value for key, value in config.values.items() if key not in _WITHHELD and not key.startswith("_")}
    try:
        parsed = architecture.config_class(**copy.deepcopy(values), attn_implementation=attention.NAME)
        _check_attention(parsed, config)
        with torch.device("meta"):
            model = architecture(parsed)
        model.model.rotary_emb = type(model.model.rotary_emb)(parsed)
    except Error:
        raise
    except Exception as error:  # transformers validates little, so a bad value can raise anything
        reason = " ".join(str(error).split())
        raise InputError(f"{config.place}transformers refuses it: {type(error).__name__}: {reason}") from error
    if 2 * model.model.rotary_emb.inv_freq.numel() != model.model.layers[0].self_attn.head_dim:
        raise config.unsupported("head_dim", "rotary positions on only a part of a head")
    return model.eval().requires_grad_(False)


def _check_attention(parsed: Any, config: Fields) -> None:
    if (rotation := parsed.rope_parameters["rope_type"]) not in _ROTATIONS:
        key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        raise config.unsupported(key, f"{rotation} rotary positions", f"it runs {', '.join(_ROTATIONS)}")
    if parsed.num_attention_heads % parsed.num_key_value_heads:
        raise config.invalid("num_key_value_heads", "must divide num_attention_heads")
