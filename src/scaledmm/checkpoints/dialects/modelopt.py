"""NVIDIA ModelOpt. Its settings are in hf_quant_config.json, in config.json, or in both."""

from __future__ import annotations

import fnmatch

from scaledmm.checkpoints.dialects.quantisation import CacheScheme, Quantisation
from scaledmm.checkpoints.schemes import FP8_TENSOR, NVFP4, Scheme
from scaledmm.core.fields import Fields

_NVFP4 = Scheme(NVFP4, "modelopt.nvfp4", global_scale="weight_scale_2", calibration="input_scale")
SCHEMES = {
    "FP8": Scheme(FP8_TENSOR, "modelopt.fp8_static", calibration="input_scale"),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4.weight_only,
}


def read(config: Fields) -> Quantisation:
    refuse_extras(config)
    algorithm = config.get("quant_algo", str)
    if algorithm not in SCHEMES:
        what = "AWQ" if "AWQ" in algorithm else "this ModelOpt algorithm"
        raise config.unsupported("quant_algo", what, f"it reads {', '.join(SCHEMES)}")
    scheme = SCHEMES[algorithm]
    block = scheme.format.scale.block_k
    if block and config.get("group_size", int, default=block) != block:
        raise config.unsupported("group_size", f"{algorithm} in other groups than {block}")
    excluded = [*config.items("exclude_modules", str, default=[]), *config.items("ignore", str, default=[])]
    return Quantisation(
        lambda name: None if any(_excludes(pattern, name) for pattern in excluded) else scheme, cache(config)
    )


def cache(config: Fields) -> CacheScheme | None:
    key = "kv_cache_quant_algo" if config.values.get("kv_cache_quant_algo") else "kv_cache_scheme"
    if config.values.get(key) in ("FP8", {"dynamic": False, "num_bits": 8, "type": "float"}):
        return CacheScheme((("k_proj.k_scale", "v_proj.v_scale"),))
    config.refuse({key: "KV caches in other formats than FP8"})
    return None


def refuse_extras(config: Fields) -> None:
    config.refuse({"pre_quant_scale": "AWQ", "has_zero_point": "zero points"})


def _excludes(pattern: str, name: str) -> bool:
    """A shell pattern, or in older checkpoints any run of whole parts of the name."""
    return fnmatch.fnmatchcase(name, pattern) or f".{pattern}." in f".{name}."
