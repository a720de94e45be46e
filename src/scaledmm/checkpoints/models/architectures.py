"""The architectures that are known to run. transformers builds each; a record holds only what differs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_class: str | None  # None if transformers has it only within a wrapper
    # Whether whole heads are rotated by halves just before attention, so that its kernel can do so. That saves a small
    # model a tenth of its time. Otherwise the model's own rotation runs.
    fused_rotation: bool = False
    refused: Mapping[str, str] = field(default_factory=dict)  # keys of the config, each with the feature that it sets


_BIDIRECTIONAL = {"use_bidirectional_attention": "attention that is not causal"}

# By `model_type`.
ARCHITECTURES = {
    "deepseek_v3": Architecture("DeepseekV3ForCausalLM"),
    "deepseek_v32": Architecture("DeepseekV32ForCausalLM"),
    "deepseek_v4": Architecture("DeepseekV4ForCausalLM"),
    "gemma2": Architecture("Gemma2ForCausalLM", fused_rotation=True, refused=_BIDIRECTIONAL),
    "gemma3_text": Architecture("Gemma3ForCausalLM", fused_rotation=True, refused=_BIDIRECTIONAL),
    "gemma4_text": Architecture("Gemma4ForCausalLM"),
    "glm_moe_dsa": Architecture("GlmMoeDsaForCausalLM"),
    "gpt_oss": Architecture("GptOssForCausalLM"),
    "llama": Architecture("LlamaForCausalLM", fused_rotation=True),
    "llama4_text": Architecture("Llama4ForCausalLM"),
    "mimo_v2_flash": Architecture("MiMoV2FlashForCausalLM"),
    "minimax_m2": Architecture("MiniMaxM2ForCausalLM"),
    "minimax_m3_vl_text": Architecture("MiniMaxM3VLForCausalLM"),
    "ministral3": Architecture("Ministral3ForCausalLM"),
    # transformers takes a config with `layer_types` for another architecture.
    "mistral": Architecture("MistralForCausalLM", fused_rotation=True, refused={"layer_types": "Ministral"}),
    "mixtral": Architecture("MixtralForCausalLM", fused_rotation=True),
    "nemotron_h": Architecture("NemotronHForCausalLM"),
    "phi3": Architecture("Phi3ForCausalLM"),
    "qwen2": Architecture("Qwen2ForCausalLM", fused_rotation=True),
    "qwen3": Architecture("Qwen3ForCausalLM", fused_rotation=True),
    "qwen3_5_moe_text": Architecture("Qwen3_5MoeForCausalLM"),
    "qwen3_5_text": Architecture("Qwen3_5ForCausalLM"),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", fused_rotation=True),
    "qwen3_next": Architecture("Qwen3NextForCausalLM"),
    "qwen3_vl_moe_text": Architecture(None),
    "qwen3_vl_text": Architecture(None),
    "step3p5": Architecture(None),
}
# These hold one of the above under `text_config`, beside towers for images or sound that text does not use.
WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "kimi_k25": "Kimi_K25ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
    "minimax_m3_vl": "MiniMaxM3SparseForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "step3p7": "Step3p7ForConditionalGeneration",
}
# Types that their publishers made up for one of the above, whose class their configs name.
ALIASES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}
