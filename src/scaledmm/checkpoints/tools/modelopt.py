"""NVIDIA ModelOpt. Its settings are in hf_quant_config.json, in config.json, or in both."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase

from scaledmm.checkpoints.tools.patterns import spellings
from scaledmm.checkpoints.tools.quantisation import CacheScheme, Quantisation, SchemeOf
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.formats.formats import FP8_ROW, FP8_TENSOR, MXFP8, NVFP4

_NVFP4 = Scheme(NVFP4, "modelopt.nvfp4", global_scale="weight_scale_2", calibration="input_scale")
SCHEMES = {
    "FP8": Scheme(FP8_TENSOR, "modelopt.fp8_static", calibration="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8_ROW, "compressed-tensors.fp8_row"),
    "MXFP8": Scheme(MXFP8, "torchao.mxfp8_rceil"),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": replace(_NVFP4.weight_only, leftover="input_scale"),
}
_MIXED = "MIXED_PRECISION"
# A cache that is cast to FP8 without calibration has no scales stored.
_CACHE = CacheScheme((("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")), may_be_unscaled=True)
_EXTRAS = {"pre_quant_scale": "AWQ", "has_zero_point": "zero points"}


def read(config: Fields) -> Quantisation:
    config.refuse(_EXTRAS)
    if config.get("quant_algo", str).upper() == _MIXED:
        return Quantisation(by_layer(config.child("quantized_layers")), _cache(config))
    scheme = _scheme(config)
    keys = [key for key in ("exclude_modules", "ignore") if config.values.get(key) is not None]
    # Old versions list nothing, and never quantise the head.
    excluded = [pattern for key in keys for pattern in config.items(key, str)] if keys else ["lm_head"]
    return Quantisation(
        lambda name: None if any(_excludes(pattern, name) for pattern in excluded) else scheme, _cache(config)
    )


def read_both(own_file: Fields, in_config: Fields) -> Quantisation:
    """hf_quant_config.json decides, but nothing that only config.json asks for is dropped."""
    in_config.refuse(_EXTRAS)
    found = read(own_file)
    return replace(found, cache=found.cache or _cache(in_config))


def _scheme(config: Fields) -> Scheme:
    algorithm = config.get("quant_algo", str).upper()
    if algorithm not in SCHEMES:
        what = "AWQ" if "AWQ" in algorithm else "this ModelOpt algorithm"
        raise config.unsupported("quant_algo", what, f"it reads {', '.join(SCHEMES)}, and {_MIXED} of those")
    block = SCHEMES[algorithm].format.scale.block_k
    if block and config.get("group_size", int, default=block) != block:
        raise config.unsupported("group_size", f"{algorithm} in other groups than {block}")
    return SCHEMES[algorithm]


def by_layer(layers: Fields) -> SchemeOf:
    """An entry is a linear, or a module that holds some, such as a layer's experts."""
    schemes = {name: _scheme(layers.child(name)) for name in layers.values}

    def scheme_of(name: str) -> Scheme | None:
        parents = (spelling.rsplit(".", up)[0] for up in range(name.count(".") + 1) for spelling in spellings(name))
        return next((schemes[parent] for parent in parents if parent in schemes), None)

    return scheme_of


def _cache(config: Fields) -> CacheScheme | None:
    key = "kv_cache_quant_algo" if config.values.get("kv_cache_quant_algo") else "kv_cache_scheme"
    asked = config.get(key, str | dict, default="none")
    if isinstance(asked, dict):
        is_fp8 = (asked.get("type"), asked.get("num_bits")) == ("float", 8) and not asked.get("dynamic")
        asked = "fp8" if is_fp8 else "other"
    if asked.lower() not in ("none", "fp8"):
        raise config.unsupported(key, "KV caches in other formats than FP8 with static scales")
    return _CACHE if asked.lower() == "fp8" else None


def _excludes(pattern: str, name: str) -> bool:
    """A shell pattern, or in older checkpoints any run of whole parts of the name."""
    return any(fnmatchcase(spelling, pattern) or f".{pattern}." in f".{spelling}." for spelling in spellings(name))
