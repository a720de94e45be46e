"""AMD Quark."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

from scaledmm.checkpoints.tools.patterns import matches, spellings
from scaledmm.checkpoints.tools.quantisation import CacheScheme, Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.formats import FP8_ROW, FP8_TENSOR, MXFP4


class Spec(NamedTuple):
    """What a layer's config says of its weight, its input or its output."""

    dtype: str
    granularity: str
    dynamic: bool = False

    def __str__(self) -> str:
        return f"{'dynamic ' * self.dynamic}{self.dtype} {self.granularity}"


_TENSOR, _CHANNEL, _MX = Spec("fp8_e4m3", "per_tensor"), Spec("fp8_e4m3", "per_channel"), Spec("fp4", "per_group")
# Quark rounds activations as compressed-tensors does.
_STATIC, _ROW = "compressed-tensors.fp8_static", "compressed-tensors.fp8_row"

# By the specs of the weights and of the activations. Each row also has a weight-only form.
SCHEMES = {
    (_TENSOR, _TENSOR): Scheme(FP8_TENSOR, _STATIC, calibration="input_scale"),
    (_CHANNEL, _CHANNEL._replace(dynamic=True)): Scheme(FP8_ROW, _ROW),
    (_MX, _MX._replace(dynamic=True)): Scheme(MXFP4, "compressed-tensors.mxfp4"),
}
_WEIGHT_ONLY = {weights: scheme.weight_only for (weights, _), scheme in SCHEMES.items()}
_CACHE = CacheScheme((("k_proj.output_scale", "v_proj.output_scale"), ("k_scale", "v_scale"), ("kv_scale", "kv_scale")))
# These change only the stored values. Others, such as rotations, can add work at run time.
_OFFLINE_ALGORITHMS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos")


def read(config: Fields) -> Quantisation:
    config.refuse({"softmax_quant_spec": "quantised attention"})
    for algorithm in config.items("algo_config", dict, default=[]):
        Fields(algorithm, f"{config.place}algo_config.").choice("name", _OFFLINE_ALGORITHMS, "this Quark algorithm")
    config.child("export", optional=True).choice("weight_format", ("real_quantized",), "weights that are not packed")
    by_name, by_class = (config.child(key, optional=True) for key in ("layer_quant_config", "layer_type_quant_config"))
    general = by_class.child("Linear") if "Linear" in by_class.values else config.child("global_quant_config")
    general.refuse({"output_tensors": "quantised outputs"})
    default, schemes = _scheme(general), {pattern: _scheme(by_name.child(pattern)) for pattern in by_name.values}
    excluded = config.items("exclude", str, default=[])

    def selects(pattern: str, name: str) -> bool:
        return any(
            matches(pattern[3:], spelling, config, "exclude")
            if pattern.startswith("re:")
            else fnmatchcase(spelling, pattern)
            for spelling in spellings(name)
        )

    def scheme_of(name: str) -> Scheme | None:
        if any(selects(pattern, name) for pattern in excluded):
            return None
        return next((schemes[key] for key in (name, *schemes) if key in schemes and selects(key, name)), default)

    return Quantisation(scheme_of, _cache(by_name, config.child("kv_cache_quant_config", optional=True)))


def _cache(*sections: Fields) -> CacheScheme | None:
    """Quark asks for an FP8 cache by quantising the outputs of k_proj and v_proj."""
    layers = [(pattern, section.child(pattern)) for section in sections for pattern in section.values]
    outputs = [(pattern, layer) for pattern, layer in layers if layer.values.get("output_tensors")]
    for pattern, layer in outputs:
        if not pattern.endswith(("k_proj", "v_proj", "qkv_proj")):
            raise layer.unsupported("output_tensors", "quantised outputs, other than keys and values")
        if _spec(layer, "output_tensors") != _TENSOR:
            raise layer.unsupported("output_tensors", "KV caches in other formats than FP8 with static scales")
    return _CACHE if outputs else None


def _scheme(layer: Fields) -> Scheme | None:
    layer.refuse({"bias": "quantised biases"})
    weights, activations = _spec(layer, "weight"), _spec(layer, "input_tensors")
    if not (weights or activations):
        return None
    if weights and (scheme := SCHEMES.get((weights, activations)) if activations else _WEIGHT_ONLY.get(weights)):
        return scheme
    pair = f"{weights or 'unquantised'} weights with {activations or 'unquantised'} activations"
    raise UnsupportedProgramError(f"{layer.place[:-1]}: scaledmm does not run {pair}")


def _spec(layer: Fields, key: str) -> Spec | None:
    if isinstance(layer.values.get(key), list):
        raise layer.unsupported(key, "Quark's quantisation in several stages")
    config = layer.child(key, optional=True)
    if not config.values:
        return None
    spec = Spec(config.get("dtype", str), config.get("qscheme", str), config.get("is_dynamic", bool, default=False))
    if config.values.get("symmetric") is False:
        raise config.unsupported("symmetric", "zero points")
    if spec.granularity == "per_channel" and config.get("ch_axis", int) not in ((0,) if key == "weight" else (0, 1)):
        raise config.unsupported("ch_axis", "scales along this axis")
    if spec.dtype == "fp4":
        if (config.values.get("group_size"), config.values.get("scale_format")) != (32, "e8m0"):
            raise config.unsupported("group_size", "Quark's FP4 in other groups than 32 with e8m0 scales")
        if spec.dynamic:
            config.choice("scale_calculation_mode", ("even",), "MXFP4 activations with this rounding of their scales")
    return spec
