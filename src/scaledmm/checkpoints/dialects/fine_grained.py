"""Fine-grained FP8, as DeepSeek and Qwen publish it and transformers writes it."""

from __future__ import annotations

from scaledmm.checkpoints.dialects.patterns import is_listed
from scaledmm.checkpoints.dialects.quantisation import Quantisation
from scaledmm.checkpoints.schemes import FP8_BLOCK, Scheme
from scaledmm.core.fields import Fields

# Whatever its name says, this scale multiplies.
SCHEME = Scheme(FP8_BLOCK, "transformers.fp8_block", scales="weight_scale_inv")
_SETTINGS = {
    "activation_scheme": ("dynamic", "fine-grained FP8 with static activation scales"),
    "scale_fmt": ("float", "fine-grained FP8 with power-of-two scales"),
    "fmt": ("e4m3", "fine-grained FP8 in another type than e4m3"),
}


def read(config: Fields) -> Quantisation:
    config.refuse({"kv_cache_scheme": "quantised KV caches", "modules_to_convert": "quantised embeddings"})
    if config.values.get("weight_block_size") != [128, 128]:
        raise config.unsupported("weight_block_size", "fine-grained FP8 in other blocks than [128, 128]")
    for setting, (supported, otherwise) in _SETTINGS.items():
        if config.get(setting, str, default=supported).lower() != supported:
            raise config.unsupported(setting, otherwise)
    key = "modules_to_not_convert" if config.values.get("modules_to_not_convert") else "ignored_layers"
    return Quantisation(lambda name: None if name.endswith("lm_head") or is_listed(name, config, key) else SCHEME)
