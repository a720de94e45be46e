"""The architectures that are known to run. transformers builds each; a record holds only what differs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_class: str
    # Whether whole heads are rotated by halves just before attention, so that its kernel can do so. That saves a small
    # model a tenth of its time. Otherwise the model's own rotation runs.
    fused_rotation: bool = False
    stored_names: Mapping[str, str] = field(default_factory=dict)  # parts of names that checkpoints spell otherwise
    refused: Mapping[str, str] = field(default_factory=dict)  # keys of the config, each with the feature that it sets


_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_BIDIRECTIONAL = {"use_bidirectional_attention": "attention that is not causal"}

# By `model_type`.
ARCHITECTURES = {
    "deepseek_v3": Architecture("DeepseekV3ForCausalLM"),
    "gemma2": Architecture("Gemma2ForCausalLM", fused_rotation=True, refused=_BIDIRECTIONAL),
    "gemma3_text": Architecture("Gemma3ForCausalLM", fused_rotation=True, refused=_BIDIRECTIONAL),
    "gemma4_text": Architecture("Gemma4ForCausalLM"),
    "gpt_oss": Architecture("GptOssForCausalLM"),
    "llama": Architecture("LlamaForCausalLM", fused_rotation=True),
    "minimax_m2": Architecture("MiniMaxM2ForCausalLM", stored_names=_MIXTRAL_NAMES),
    "ministral3": Architecture("Ministral3ForCausalLM"),
    # transformers takes a config with `layer_types` for another architecture.
    "mistral": Architecture("MistralForCausalLM", fused_rotation=True, refused={"layer_types": "Ministral"}),
    "mixtral": Architecture("MixtralForCausalLM", fused_rotation=True, stored_names=_MIXTRAL_NAMES),
    "phi3": Architecture("Phi3ForCausalLM"),
    "qwen2": Architecture("Qwen2ForCausalLM", fused_rotation=True),
    "qwen3": Architecture("Qwen3ForCausalLM", fused_rotation=True),
    "qwen3_5_moe_text": Architecture("Qwen3_5MoeForCausalLM"),
    "qwen3_5_text": Architecture("Qwen3_5ForCausalLM"),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", fused_rotation=True),
}
# These hold one of the above under `text_config`, beside towers for images or sound that text does not use.
WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
TOWERS = r"(model\.)?(vision_tower|visual|multi_modal_projector|embed_vision|audio_tower|embed_audio)\."
