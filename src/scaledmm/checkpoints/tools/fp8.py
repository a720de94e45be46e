"""`fp8`: blocks as DeepSeek and Qwen publish them, or one static scale a tensor as AutoFP8 and Mistral do."""

from __future__ import annotations

from dataclasses import replace

from scaledmm.checkpoints.tools import modelopt
from scaledmm.checkpoints.tools.patterns import is_head, listing
from scaledmm.checkpoints.tools.quantisation import CacheScheme, Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.formats.formats import FP8_BLOCK, FP8_TENSOR, MXFP4

# Whatever its name says, `weight_scale_inv` multiplies.
_BLOCKS = Scheme(FP8_BLOCK, "transformers.fp8_block", scales="weight_scale_inv", other_scales="scale")
_BY_SCALE_FORMAT = {
    "float": _BLOCKS,
    "ue8m0": replace(_BLOCKS, rule="deepseek.fp8_block_ue8m0", power_of_two_scales=True),
}
_AUTOFP8 = Scheme(FP8_TENSOR, "compressed-tensors.fp8_static", calibration="input_scale")
_MISTRAL = replace(_AUTOFP8, scales="weight_scale_inv", calibration="activation_scale")
# DeepSeek-V4's experts. Its own code gives 128 activations one power of two. One for each 32 suits the kernels, and
# rounds alike wherever the result is no subnormal of E4M3.
_FP4_EXPERTS = Scheme(MXFP4, "torchao.mxfp8_rceil", scales=_BLOCKS.scales, other_scales=_BLOCKS.other_scales)
_CACHE = CacheScheme((("k_scale", "v_scale"), ("kv_scale", "kv_scale"), ("k_proj.output_scale", "v_proj.output_scale")))


def read(config: Fields) -> Quantisation:
    config.refuse({"modules_to_convert": "quantised embeddings"})
    config.choice("fmt", ("e4m3", "e4m3fn", "float8_e4m3fn"), "FP8 in another type than e4m3")
    cache = config.choice("kv_cache_scheme", ("none", "static"), "KV caches without static scales")
    scheme = of_experts = _scheme(config)
    if config.choice("expert_dtype", ("fp8", "fp4"), "experts in this format") == "fp4":
        if not scheme.power_of_two_scales:
            raise config.unsupported("expert_dtype", "FP4 experts unless scale_fmt is ue8m0")
        of_experts = _FP4_EXPERTS
    requantised = modelopt.by_layer(config.child("quantized_layers", optional=True))
    key = "modules_to_not_convert" if config.values.get("modules_to_not_convert") else "ignored_layers"
    is_listed = listing(config, key)

    def scheme_of(name: str) -> Scheme | None:
        if is_head(name) or is_listed(name):
            return None
        return requantised(name) or (of_experts if "experts" in name.split(".") else scheme)

    return Quantisation(scheme_of, _CACHE if cache == "static" else None)


def _scheme(config: Fields) -> Scheme:
    static = config.choice("activation_scheme", ("dynamic", "static"), "this kind of activation scale") == "static"
    # AutoFP8 names no blocks. For transformers that means 128 x 128, and only null means none.
    from_autofp8 = "weight_block_size" not in config.values and (static or "ignored_layers" in config.values)
    blocks = None if from_autofp8 else config.values.get("weight_block_size", [128, 128])
    if blocks is None:
        if not static:
            raise config.unsupported("activation_scheme", "FP8 activations with one dynamic scale a tensor")
        return _AUTOFP8 if from_autofp8 else _MISTRAL
    if blocks != [128, 128]:
        raise config.unsupported("weight_block_size", "fine-grained FP8 in other blocks than [128, 128]")
    if static:
        raise config.unsupported("activation_scheme", "fine-grained FP8 with static activation scales")
    return _BY_SCALE_FORMAT[config.choice("scale_fmt", _BY_SCALE_FORMAT, "block scales in this format")]
