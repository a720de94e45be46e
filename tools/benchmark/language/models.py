"""The models to measure: SmolLM2, and randomly filled ones of larger models' shapes."""

import json
import math
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file

from scaledmm import checkpoints

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Shape:
    kind: str
    sizes: dict
    format: str = "mxfp4"  # of its quantised form


def _sizes(hidden, layers, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


_QWEN3 = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "1b": Shape("llama", _sizes(2048, 16, 32, 8, 128256, intermediate_size=8192, tie_word_embeddings=True)),
    "8b": Shape("llama", _sizes(4096, 32, 32, 8, 128256, intermediate_size=14336)),
    "gpt-oss-20b": Shape("gpt_oss", _sizes(2880, 24, 64, 8, 201088, intermediate_size=2880, num_local_experts=32)),
    "qwen3-30b-a3b": Shape("qwen3_moe", _sizes(2048, 48, 32, 4, 151936, norm_topk_prob=True, **_QWEN3), "nvfp4"),
}


def has_experts(name):
    return name in SHAPES and SHAPES[name].kind != "llama"


def name_of(folder):
    """A folder from the hub is named by its commit."""
    return "smollm2" if folder.parent.name == "snapshots" else folder.name


def checkpoint(name, work, quantised=False, layers=None):
    """A folder. A random model is in bfloat16 or quantised, a shard a layer. One with experts is always quantised."""
    work.mkdir(parents=True, exist_ok=True)
    if name == "smollm2":
        return checkpoints.locate(SMOLLM2)
    shape, quantised = SHAPES[name], quantised or has_experts(name)
    sizes = shape.sizes | ({"num_hidden_layers": layers} if layers else {})
    folder = work / f"{name}-{sizes['num_hidden_layers']}-{shape.format if quantised else 'bfloat16'}"
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        config = transformers.AutoConfig.for_model(
            shape.kind, **sizes, max_position_embeddings=131072, dtype="bfloat16"
        )
        _fill(config, folder, shape.format if quantised else None)
        quantisation = {"quantization_config": _quantisation(shape)} if quantised else {}
        (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | quantisation))
    return folder


def _quantisation(shape):
    if shape.kind == "gpt_oss":
        return {"quant_method": "mxfp4"}
    blocks = {"strategy": "group", "group_size": 32}, {"strategy": "tensor_group", "group_size": 16}
    weights = {"num_bits": 4, "type": "float"} | blocks[nvfp4 := shape.format == "nvfp4"]
    group = {"targets": ["Linear"], "weights": weights}
    group["input_activations"] = weights | {"dynamic": "local" if nvfp4 else True}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "ignore": ignored, "config_groups": {"all": group}}


def _fill(config, folder, format):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shards, index = {}, {}
    for name, parameter in model.named_parameters():
        shards.setdefault(".".join(name.split(".")[:3]), {})[name] = parameter.shape
    torch.manual_seed(0)
    for shard, shapes in shards.items():
        tensors = {}
        for name, shape in shapes.items():
            tensors |= _tensors(config.model_type, name, shape, format)
        save_file(tensors, folder / f"{shard}.safetensors")
        index |= dict.fromkeys(tensors, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _tensors(kind, name, shape, format):
    """What a checkpoint stores for one of transformers' parameters."""
    if len(shape) == 1 or name.endswith("bias"):
        return {name: torch.full(shape, float("norm" in name), dtype=torch.bfloat16)}
    if len(shape) == 3 and kind == "gpt_oss":
        experts, k, rows = shape
        blocks = repeated((experts, rows, k // 2), _bytes).unflatten(2, (-1, 16))
        return {f"{name}_blocks": blocks, f"{name}_scales": _exponents(blocks.shape[:3])}
    if len(shape) == 3:
        prefix, _, stack = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        linears = (f"{prefix}.{expert}.{part}" for expert in range(shape[0]) for part in parts)
        return {
            key: x for each in linears for key, x in _packed(each, shape[1] // len(parts), shape[2], format).items()
        }
    if format and "_proj" in name and kind != "gpt_oss":
        return _packed(name.removesuffix(".weight"), *shape, format)
    return {name: repeated(shape, normal)}


def _packed(linear, rows, k, format):
    found = {"weight_packed": repeated((rows, k // 2), _bytes), "weight_scale": _exponents((rows, k // 32))}
    if format == "nvfp4":
        found["weight_scale"] = torch.ones(rows, k // 16).to(torch.float8_e4m3fn)
        found |= {"weight_global_scale": torch.tensor([256.0]), "input_global_scale": torch.tensor([64.0])}
    return {f"{linear}.{name}": tensor for name, tensor in found.items()}


def repeated(shape, draw):
    """Rows repeat, because drawing billions of numbers takes minutes. No engine can profit from that."""
    rows = math.prod(shape[:-1])
    return draw((some := math.gcd(rows, 256), shape[-1])).repeat(rows // some, 1).reshape(shape)


def normal(shape):
    return (0.02 * torch.randn(shape)).bfloat16()


def _bytes(shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def _exponents(shape):
    return repeated(shape, lambda some: torch.randint(118, 121, some, dtype=torch.uint8))
