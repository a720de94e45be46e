"""The models to measure: SmolLM2, and randomly filled ones of larger models' shapes."""

import json

import torch
import transformers
from safetensors.torch import save_file

from scaledmm import checkpoints

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_MXFP4_GROUP = {"targets": ["Linear"], "weights": _MXFP4, "input_activations": _MXFP4 | {"dynamic": True}}
_MXFP4_CONFIG = {"quant_method": "compressed-tensors", "ignore": ["lm_head"], "config_groups": {"all": _MXFP4_GROUP}}


def checkpoint(name, work, mxfp4=False):
    """A folder. A random model is in bfloat16, or else stored in MXFP4, a shard a layer."""
    if name == "smollm2":
        return checkpoints.locate(SMOLLM2)
    folder = work / (f"{name}-mxfp4" if mxfp4 else name)
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        config = transformers.LlamaConfig(**_LLAMA3, **SHAPES[name], dtype="bfloat16")
        _fill(config, folder, mxfp4)
        quantisation = {"quantization_config": _MXFP4_CONFIG} if mxfp4 else {}
        (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | quantisation))
    return folder


def _fill(config, folder, mxfp4):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    shards, index = {}, {}
    for name, parameter in model.named_parameters():
        shards.setdefault(".".join(name.split(".")[:3]), {})[name] = parameter.shape
    torch.manual_seed(0)
    for shard, shapes in shards.items():
        tensors = {key: value for name, shape in shapes.items() for key, value in _random(name, shape, mxfp4).items()}
        save_file(tensors, folder / f"{shard}.safetensors")
        index |= dict.fromkeys(tensors, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _random(name, shape, mxfp4):
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    rows, k = shape
    if mxfp4 and "_proj" in name:
        elements = torch.randint(256, (256, k // 2), dtype=torch.uint8).repeat(rows // 256, 1)
        return {
            f"{name}_packed": elements,
            f"{name}_scale": torch.randint(118, 121, (rows, k // 32), dtype=torch.uint8),
        }
    # Rows repeat, because drawing billions of numbers takes minutes. No engine can profit from that.
    return {name: (0.02 * torch.randn(256, k)).bfloat16().repeat(rows // 256, 1)}
