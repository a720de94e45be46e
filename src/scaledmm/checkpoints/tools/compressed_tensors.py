"""compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

import re
from typing import NamedTuple

from scaledmm.checkpoints.tools.patterns import matches, spellings
from scaledmm.checkpoints.tools.quantisation import CacheScheme, Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.formats import FP8_BLOCK, FP8_ROW, FP8_TENSOR, MXFP4, MXFP8, NVFP4


class Arguments(NamedTuple):
    """What a config group says of its weights or of its activations."""

    bits: int
    strategy: str
    block: tuple[int, ...] = ()
    dynamic: bool = False

    def __str__(self) -> str:
        block = f" of {'x'.join(map(str, self.block))}" if self.block else ""
        return f"{'dynamic ' * self.dynamic}{self.bits}-bit by {self.strategy}{block}"


_TENSOR, _CHANNEL, _TOKEN = Arguments(8, "tensor"), Arguments(8, "channel"), Arguments(8, "token", dynamic=True)
_STATIC, _ROW = "compressed-tensors.fp8_static", "compressed-tensors.fp8_row"

# By the arguments of the weights and of the activations. Each row also has a weight-only form.
SCHEMES = {
    (_TENSOR, _TENSOR): Scheme(FP8_TENSOR, _STATIC, calibration="input_scale"),
    (_CHANNEL, _TENSOR): Scheme(FP8_ROW, _STATIC, calibration="input_scale"),
    (_TENSOR, _TOKEN): Scheme(FP8_TENSOR, _ROW),
    (_CHANNEL, _TOKEN): Scheme(FP8_ROW, _ROW),
    (Arguments(8, "block", (128, 128)), Arguments(8, "group", (128,), True)): Scheme(
        FP8_BLOCK, "compressed-tensors.fp8_block"
    ),
    (Arguments(8, "group", (32,)), Arguments(8, "group", (32,), True)): Scheme(MXFP8, "compressed-tensors.mxfp8"),
    (Arguments(4, "group", (32,)), Arguments(4, "group", (32,), True)): Scheme(
        MXFP4, "compressed-tensors.mxfp4", elements="weight_packed"
    ),
    (Arguments(4, "tensor_group", (16,)), Arguments(4, "tensor_group", (16,), True)): Scheme(
        NVFP4,
        "compressed-tensors.nvfp4",
        elements="weight_packed",
        global_scale="weight_global_scale",
        calibration="input_global_scale",
        globals_divide=True,
    ),
}
_WEIGHT_ONLY = {(weights, None): scheme.weight_only for (weights, _), scheme in SCHEMES.items()}
_CLASSES = ("Linear", "Module")


def read(config: Fields) -> Quantisation:
    config.refuse({"moe_sparsity_config": "sparse experts"})
    if config.child("transform_config", optional=True).values.get("config_groups"):
        raise config.unsupported("transform_config", "rotations")
    sparsity = config.child("sparsity_config", optional=True)
    if sparsity.get("format", str, default="dense") != "dense":
        raise sparsity.unsupported("format", "sparse storage")
    groups = config.child("config_groups")
    by_target: dict[str, Scheme] = {}
    for group in map(groups.child, groups.values):
        by_target |= dict.fromkeys(group.items("targets", str), _scheme(group))
    ignored = config.items("ignore", str, default=[])
    # As in the tool: a layer's name beats a pattern, a pattern beats a class, and ties go by the alphabet.
    targets = sorted(by_target, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))

    def scheme_of(name: str) -> Scheme | None:
        if any(_selects(target, name, config, "ignore") for target in ignored):
            return None
        return next((by_target[target] for target in targets if _selects(target, name, config, "config_groups")), None)

    return Quantisation(scheme_of, _cache(config))


def _cache(config: Fields) -> CacheScheme | None:
    cache = config.child("kv_cache_scheme", optional=True)
    if not cache.values:
        return None
    if cache.values.get("type") in (None, "int") or _arguments(cache) != _TENSOR:
        raise config.unsupported("kv_cache_scheme", "KV caches in other formats than FP8 with static scales")
    return CacheScheme((("k_scale", "v_scale"),))


def _selects(target: str, name: str, config: Fields, key: str) -> bool:
    if target.startswith("re:"):
        return any(matches(target[3:], spelling, config, key) for spelling in spellings(name))
    return target in (*spellings(name), *_CLASSES)


def _scheme(group: Fields) -> Scheme:
    group.refuse({"output_activations": "quantised outputs or KV caches"})
    if not group.values.get("weights"):
        raise group.unsupported("weights", "groups that quantise only activations, attention or KV caches")
    weights, inputs = _arguments(group.child("weights")), group.child("input_activations", optional=True)
    activations = _arguments(inputs) if inputs.values else None
    scheme = SCHEMES.get((weights, activations)) if activations else _WEIGHT_ONLY.get((weights, None))
    if scheme is None:
        pair = f"{weights} weights with {activations or 'unquantised'} activations"
        raise UnsupportedProgramError(f"{group.place[:-1]}: scaledmm does not run {pair}")
    return scheme


def _arguments(config: Fields) -> Arguments:
    if config.get("type", str, default="int").lower() != "float":
        raise config.unsupported("type", "integer quantisation, such as GPTQ and AWQ write")
    if not config.get("symmetric", bool, default=True):
        raise config.unsupported("symmetric", "zero points")
    if config.get("actorder", str | bool, default=False) not in (False, "weight", "static"):
        raise config.unsupported("actorder", "GPTQ's reordered groups")
    size = config.get("group_size", int, default=0)
    strategy = config.get("strategy", str, default="group" if size > 0 else "channel" if size else "tensor").lower()
    dynamic = config.get("dynamic", bool | str, default=False)
    if dynamic not in (False, "local" if strategy == "tensor_group" else True):
        raise config.unsupported("dynamic", f"this kind of dynamic scale by {strategy}")
    block = [size] if size > 0 else _block_structure(config)
    return Arguments(config.get("num_bits", int, default=8), strategy, tuple(block), bool(dynamic))


def _block_structure(config: Fields) -> list[int]:
    """Older versions write it as "128x128"."""
    written = config.values.get("block_structure")
    if isinstance(written, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", written):
        return [int(size) for size in written.split("x")]
    return config.items("block_structure", int, default=[])
