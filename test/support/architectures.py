"""A small model of each architecture: as the tools quantised it, and randomly filled at other sizes."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from support.checkpoints import random_model

FOLDERS = sorted((Path(__file__).parents[1] / "fixtures" / "architectures").iterdir())
BY_NAME = {folder.name: folder for folder in FOLDERS}

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 150}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_LONGROPE |= {"short_factor": [1.0, 1.2, 1.4, 1.6], "long_factor": [1.0, 3.0, 6.0, 9.0]}
_WINDOW = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 24}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_conv_kernel_dim": 3}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20}
_DELTA_NET |= {"linear_value_head_dim": 24}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
_SHARED = {"num_experts": 5, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32}
_GEMMA_4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 100}
_GEMMA_4 |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "final_logit_softcapping": 3.0}
_GEMMA_4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_INNER = {"moe_intermediate_size": 64}

# By `model_type`, what differs from `random_model`'s sizes.
SETTINGS = {
    "deepseek_v3": _LATENT | _GROUPS | _INNER | {"num_key_value_heads": 6, "rope_parameters": _YARN},
    "gemma2": _WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 20},
    "gemma3_text": _WINDOW | {"query_pre_attn_scalar": 20},
    "gemma4_text": _WINDOW | _GEMMA_4 | _INNER,
    "gpt_oss": _WINDOW | _EXPERTS | {"rope_parameters": _YARN, "swiglu_limit": 1.5},
    "llama": {"mlp_bias": True},
    "minimax_m2": _EXPERTS | {"head_dim": 16, "partial_rotary_factor": 0.5, "bos_token_id": None},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"llama_4_scaling_beta": 0.5, "factor": 60.0, "original_max_position_embeddings": 10},
    },
    "mistral": {"sliding_window": 7},
    "mixtral": _EXPERTS | {"sliding_window": 7},
    "phi3": {
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 20,
        "sliding_window": 9,
        "pad_token_id": 0,
    },
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_5_moe_text": _DELTA_NET | _SHARED | _INNER,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _EXPERTS | _INNER | {"mlp_only_layers": [0], "norm_topk_prob": False},
}


def saved_model(kind, folder, dtype=torch.float32, **settings):
    model = random_model(kind, dtype, **SETTINGS.get(kind, {}) | settings)
    model.save_pretrained(folder)
    return model


def tool_s_logits(folder):
    """The prompt, and its logits."""
    expected = load_file(folder / "expected.safetensors")
    return expected["input_ids"][0], expected["logits"][0]


def tokens(*shape):
    return torch.randint(100, shape, generator=torch.Generator().manual_seed(0))
