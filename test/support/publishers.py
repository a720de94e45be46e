"""Small models in the layouts of published checkpoints. Their names and configs follow those; no tool wrote them."""

import torch
from support.architectures import saved_model
from support.layouts import E8M0, deepseek_fp4, fp8, modelopt_fp8, modelopt_nvfp4, publish

_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_UE8M0, _FINE = _BLOCKS | {"scale_fmt": "ue8m0"}, fp8("weight_scale_inv")
_LINEARS, _EXPERT = r"(_proj|_mqa|wq_b|wk|_qkvz)\.weight", r"experts\.\d"
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_V4 = {"head_dim": 64, "o_lora_rank": 128, "moe_intermediate_size": 160, "intermediate_size": 160}
_V4 |= {"num_hidden_layers": 2, "compress_ratios": [4, 128]}
_V4_LINEARS = {r"attn\.(indexer\.wq_b|w[qo]_[ab]|wkv)\.|shared_experts": fp8("scale", store=lambda x: x.to(E8M0))}
_V4_NVFP4 = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in range(2)}
_MXFP8 = fp8("weight_scale", 1, 32, lambda scales: scales.to(E8M0).view(torch.uint8))


def _transposed_fp8(stack):
    """Qwen stores [experts, K, N], and transformers saves what it holds."""
    return fp8("scale_inv")(stack.mT)


def _mixed(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


# By the publisher's name: the type, the section of the config, each weight's format, and what else differs.
PUBLISHED = {
    "Kimi-K2": ("deepseek_v3", _BLOCKS, {_LINEARS: _FINE}, {}, {"model_type": "kimi_k2"}),
    "Kimi-K2.5-NVFP4": (
        "deepseek_v3",
        _NVFP4 | {"ignore": ["language_model.lm_head", "language_model.model.layers.0*", "*.self_attn.[qo]*", "*mqa"]},
        {r"layers\.1\.(mlp.*_proj|self_attn\.kv_b_proj)": modelopt_nvfp4},
        {"wrapper": "kimi_k25"},
        {},
    ),
    "DeepSeek-V3.2": ("deepseek_v32", _UE8M0, {rf"(?<!weights){_LINEARS}": _FINE}, {}, {}),
    "DeepSeek-V4": ("deepseek_v4", _UE8M0, {_EXPERT: deepseek_fp4} | _V4_LINEARS, _V4, {"expert_dtype": "fp4"}),
    "DeepSeek-V4-NVFP4": (
        "deepseek_v4",
        _UE8M0 | {"quantized_layers": _V4_NVFP4},
        {_EXPERT: modelopt_nvfp4} | _V4_LINEARS,
        _V4,
        {"expert_dtype": "fp4", "model_type": "deepseek_ref"},
    ),
    "Llama-4-FP8": (
        "llama4_text",
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*lm_head", "*self_attn*", "*router", "vision*"]},
        {r"feed_forward.*_proj": modelopt_fp8},
        {},
        {},
    ),
    "MiniMax-M3-NVFP4": (
        "minimax_m3_vl_text",
        _mixed(
            {"language_model.model.layers.1.block_sparse_moe.experts": "NVFP4"}
            | {f"language_model.model.layers.{each}": "MXFP8" for each in ("0.mlp", "1.self_attn.index_q_proj")}
        ),
        {_EXPERT: modelopt_nvfp4, r"^language_model.*(\.0\.mlp|index_q_proj)": _MXFP8},
        {},
        {},
    ),
    "Nemotron-3.5-NVFP4": (
        "nemotron_h",
        _mixed(
            {"backbone.layers.0.mixer": "FP8", "backbone.layers.1.mixer.experts": "NVFP4", "lm_head": "W4A16_NVFP4"}
        ),
        {r"mixer\.(in|out)_proj": modelopt_fp8, f"{_EXPERT}|lm_head": modelopt_nvfp4},
        {},
        {},
    ),
    "Qwen3-Next-FP8": ("qwen3_next", _BLOCKS, {_LINEARS: _FINE}, {}, {}),
    "Qwen3-VL-FP8": (
        "qwen3_vl_moe_text",
        _BLOCKS,
        {r"\.experts\.": _transposed_fp8, r"self_attn.*_proj": _FINE},
        {"moe_intermediate_size": 160},
        {},
    ),
    "Step-3.7-FP8": (
        "step3p5",
        _BLOCKS | {"modules_to_not_convert": [".*self_attn"]},
        {r"^model.*(mlp|moe|expert)\.\w+_proj": _FINE},
        {},
        {},
    ),
}


def published(name, folder):
    """The checkpoint, and transformers' model with its dequantised weights."""
    kind, section, formats, settings, config = PUBLISHED[name]
    model = saved_model(kind, folder / "wide", **settings)
    publish(folder / "wide", folder / "published", section, formats, **config)
    loaded = type(model).from_pretrained(folder / "wide", attn_implementation="eager", experts_implementation="eager")
    return folder / "published", loaded.requires_grad_(False)
