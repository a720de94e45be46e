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
_DEEPSEEK = _LATENT | _GROUPS | _INNER | {"num_key_value_heads": 6, "rope_parameters": _YARN}
_INDEXER = {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 16}  # with few heads, scores would tie at 0
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_DEEPSEEK_4 = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "compress_rate_hca": 5, "num_hash_layers": 1}
_DEEPSEEK_4 |= {"head_dim": 32, "qk_rope_head_dim": 8, "num_key_value_heads": 1, "q_lora_rank": 32, "o_groups": 2}
_DEEPSEEK_4 |= {"o_lora_rank": 16, "n_routed_experts": 5, "num_experts_per_tok": 2, "hc_sinkhorn_iters": 3}
_DEEPSEEK_4 |= {"sliding_window": 7, "swiglu_limit": 1.5, "intermediate_size": 64, "index_topk": 2}
_LLAMA_4 = {"head_dim": 16, "intermediate_size_mlp": 96, "moe_layers": [1], "no_rope_layers": [1, 0]}
_LLAMA_4 |= {"attention_chunk_size": 5, "floor_scale": 4, "attn_scale": 0.5}
_MIMO = {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "sliding_window": 7, "n_routed_experts": 5}
_BLOCKS = {"sparse_block_size": 3, "sparse_topk_blocks": 3, "sparse_num_index_heads": 2, "sparse_index_dim": 16}
_MINIMAX_3 = {"sparse_attention_config": _BLOCKS | {"sparse_attention_freq": [0, 1]}, "moe_layer_freq": [0, 1]}
_MINIMAX_3 |= {"head_dim": 16, "partial_rotary_factor": 0.5, "hidden_act": "swigluoai", "swiglu_limit": 1.5}
_MINIMAX_3 |= {"dense_intermediate_size": 64, "shared_intermediate_size": 32, "bos_token_id": None}
_NEMOTRON = {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "head_dim": 16, "mamba_num_heads": 6}
_NEMOTRON |= {"mamba_head_dim": 16, "ssm_state_size": 20, "n_groups": 2, "chunk_size": 8, "n_routed_experts": 5}
_NEMOTRON |= {"moe_latent_size": 32, "moe_shared_expert_intermediate_size": 32, "time_step_limit": (0.4, 1.2)}
_MROPE = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
_STEP = {"moe_num_experts": 5, "moe_top_k": 2, "moe_layers_enum": "1", "share_expert_dim": 32}
_STEP |= {"partial_rotary_factors": [1.0, 0.5], "swiglu_limits": [0, 1.0], "num_sliding_attention_heads": 4}

# By `model_type`, what differs from `random_model`'s sizes.
SETTINGS = {
    "deepseek_v3": _DEEPSEEK | {"topk_group": 1},
    "deepseek_v32": _DEEPSEEK | _INDEXER,
    "deepseek_v4": _INDEXER | _DEEPSEEK_4 | _INNER,
    "gemma2": _WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 20},
    "gemma3_text": _WINDOW | {"query_pre_attn_scalar": 20},
    "gemma4_text": _WINDOW | _GEMMA_4 | _INNER,
    "glm_moe_dsa": _DEEPSEEK | _INDEXER | _ONE_GROUP | {"indexer_types": ["full", "shared"]},
    "gpt_oss": _WINDOW | _EXPERTS | {"rope_parameters": _YARN, "swiglu_limit": 1.5},
    "llama": {"mlp_bias": True},
    "llama4_text": _LLAMA_4 | _EXPERTS | {"wrapper": "llama4"},
    "mimo_v2_flash": _MIMO | _INNER | {"num_experts_per_tok": 2},
    "minimax_m2": _EXPERTS | {"head_dim": 16, "partial_rotary_factor": 0.5, "bos_token_id": None},
    "minimax_m3_vl_text": _MINIMAX_3 | _EXPERTS | {"wrapper": "minimax_m3_vl"},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"llama_4_scaling_beta": 0.5, "factor": 60.0, "original_max_position_embeddings": 10},
    },
    "mistral": {"sliding_window": 7},
    "mixtral": _EXPERTS | {"sliding_window": 7},
    "nemotron_h": _NEMOTRON | _INNER,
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
    "qwen3_next": _DELTA_NET | _SHARED | _INNER,
    "qwen3_vl_moe_text": _MROPE | _EXPERTS | _INNER | {"wrapper": "qwen3_vl_moe"},
    "qwen3_vl_text": _MROPE | {"wrapper": "qwen3_vl"},
    "step3p5": _WINDOW | _STEP | _INNER | {"wrapper": "step3p7"},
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
