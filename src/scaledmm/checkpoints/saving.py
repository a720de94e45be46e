"""Quantises an ordinary checkpoint into a compressed-tensors one, which transformers and vLLM read."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from scaledmm.checkpoints import compiling
from scaledmm.checkpoints.calibrating import calibrated
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.files import sources, stored, writing
from scaledmm.checkpoints.files.fingerprints import fingerprint
from scaledmm.checkpoints.models import configs
from scaledmm.checkpoints.models.assembly import Assembly
from scaledmm.checkpoints.tools import compressed_tensors_out as tool
from scaledmm.checkpoints.tools.patterns import spellings
from scaledmm.core.fields import Fields
from scaledmm.core.progress import Progress
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats.dtypes import E2M1
from scaledmm.formats.formats import FP8_ROW, MXFP4
from scaledmm.quantisation import linears
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.lazy import Lazy

_STACKED = "gate_up_proj"
# The linears of one module that vLLM runs as one matmul.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("0", "1"),  # the same two, where transformers joins them as it loads them
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)


@dataclasses.dataclass(frozen=True)
class Linear:
    conversion: Conversion
    tensors: dict[str, Lazy]  # as a `Linear`'s, with plain scales
    is_expert: bool


def check_recipes(choices: Choices) -> None:
    for recipe in filter(None, (choices.quantize, *dict(choices.plan.layers).values())):
        tool.require_recipe(recipe, choices.calibration is not None)


def save(folder: Path, output: Path, choices: Choices) -> None:
    """Of recipes that have been checked."""
    before, fields = fingerprint(folder), Fields.read(folder / "config.json")
    assembly, config = compiling.assembled(folder, dataclasses.replace(choices, calibration=None)), configs.read(fields)
    _refuse_what_the_format_lacks(assembly, config)
    layers = _quantised(assembly, calibrated(folder, choices) if choices.calibration else {})
    kept = _kept(folder, assembly, layers)
    tensors = kept | {
        f"{assembly.stored(name)}.{key}": tensor
        for name, layer in layers.items()
        for key, tensor in tool.tensors_of(layer.conversion, layer.tensors).items()
    }
    targets = _targets(assembly, layers)
    described = tool.config_of(targets, _ignored(assembly, kept))
    _warn_of_transformers(assembly, next(iter(targets)), kept)
    write(folder, output, before, described, tensors)


def write(folder: Path, output: Path, before: str, described: object, tensors: Mapping[str, Lazy]) -> None:
    """`before` is the folder's fingerprint, and `described` the new config's section on quantisation."""
    fields = Fields.read(folder / "config.json")

    def check() -> None:
        if fingerprint(folder) != before:
            raise InputError(f"{folder} changed while it was quantised; try again once nothing writes to it")

    with Progress() as progress:
        progress.stage("writing weights", 0)
        writing.write(
            folder, output, {**fields.values, "quantization_config": described}, _shown(tensors, progress), check
        )


def _refuse_what_the_format_lacks(assembly: Assembly, config: configs.ModelConfig) -> None:
    if any(isinstance(module, Embedding) and module.format for module in assembly.step.modules()):
        raise UnsupportedProgramError(
            "compressed-tensors cannot tie a quantised lm_head to the embedding; leave it out"
        )
    converters = get_checkpoint_conversion_mapping(config.parsed.model_type) or ()
    stacks_experts = any(pattern.endswith(_STACKED) for each in converters for pattern in each.target_patterns)
    for name, layer in assembly.ordinary.items():
        if layer.conversion is None:
            continue
        if name in assembly.rearranged:
            name = name.rsplit(".", 2)[0] if layer.is_routed else name
            raise UnsupportedProgramError(
                f"{name} is not stored as a linear's weight, which compressed-tensors needs; "
                f"add --skip '*.{name.rpartition('.')[2]}', or compile the checkpoint with --quantize"
            )
        if layer.is_routed and not stacks_experts:
            raise UnsupportedProgramError(
                f"compressed-tensors stores experts one by one, and transformers cannot load those of "
                f"{config.parsed.model_type} so; add --skip '*.experts'"
            )
        k, block = layer.weight.shape[1], layer.conversion.format.scale.block_k
        if block and k % block:
            name = name.rpartition(".")[0] if layer.is_routed else name
            raise UnsupportedProgramError(
                f"{name} has {k} inputs, but compressed-tensors needs whole blocks of {block}; "
                f"add --skip '*.{name.rpartition('.')[2]}', or write fp8"
            )


def _warn_of_transformers(assembly: Assembly, first: Conversion, kept: Collection[str]) -> None:
    """It dequantises all experts by the config's first recipe, as it loads them. That knows only two formats."""
    formats = {layer.conversion and layer.conversion.format for layer in assembly.ordinary.values() if layer.is_routed}
    has_plain = None in formats and any(re.search(r"\.experts\.\d+\.", name) for name in kept)  # stacks pass
    if formats - {None} - ({first.format} & {FP8_ROW, MXFP4}) or (has_plain and first.format.element == E2M1):
        warnings.warn(
            "transformers 5.27 fails on these experts or misreads them, whichever tool writes them; "
            "to load the checkpoint there, give all experts fp8, or all an MXFP4 recipe",
            stacklevel=1,
        )


def _quantised(assembly: Assembly, calibration: Mapping[str, Lazy]) -> dict[str, Linear]:
    """By the names that they have with experts one by one."""
    found: dict[str, Linear] = {}
    ranges: dict[str, list[Lazy]] = defaultdict(list)  # of the inputs of each linear, over a layer's experts
    for name, layer in assembly.ordinary.items():
        if conversion := layer.conversion:
            given, plain = calibration if layer.is_calibrated else {}, conversion.weight_only
            tensors = linears.quantised(layer.weight, name, plain, given).tensors
            if conversion.takes_calibration:
                if not given:
                    raise UnsupportedProgramError(f"{name} is never calibrated, as its recipe needs; give it another")
                scales = ranges[name.rpartition(".")[0] if layer.is_routed else name]
                scales.append(given[f"{name}.calibration"])
                tensors["input_global_scale"] = _widest(scales)
            for index, part in enumerate(parts := _parts(name, layer.is_routed)):
                found[part] = Linear(conversion, _rows(tensors, index, len(parts)), layer.is_routed)
    share_global_scales(found)
    return found


def _widest(scales: list[Lazy]) -> Lazy:
    """One expert sees too few tokens for a range of its own. One that saw none has the scale 1."""

    def load() -> torch.Tensor:
        found = torch.cat([scale.load() for scale in scales])
        return (found[found != 1] if (found != 1).any() else found).amax(0, keepdim=True)

    return Lazy(torch.float32, (1,), load)


def _parts(name: str, is_expert: bool) -> list[str]:
    """The linears that the format has for one of ours. A stack of experts holds the gate's rows and then up's."""
    if not is_expert:
        return [name]
    experts, part, index = name.rsplit(".", 2)
    return [f"{experts}.{index}.{each}" for each in (("gate_proj", "up_proj") if part == _STACKED else (part,))]


def _rows(tensors: dict[str, Lazy], part: int, parts: int) -> dict[str, Lazy]:
    return tensors | {key: tensors[key].map(lambda x: x.chunk(parts)[part]) for key in ("weight", "scales")}


def share_global_scales(layers: Mapping[str, Linear]) -> None:
    groups: dict[object, list[dict[str, Lazy]]] = defaultdict(list)
    for name, layer in layers.items():
        parent, _, own = name.rpartition(".")
        if layer.conversion.format.global_scale and (joined := next((each for each in _JOINED if own in each), None)):
            groups[parent, joined].append(layer.tensors)
    for group in groups.values():
        for tensors, shared in zip(group, tool.with_one_global_scale(list(map(dict, group))), strict=True):
            tensors.update(shared)


def _kept(folder: Path, assembly: Assembly, layers: Collection[str]) -> dict[str, Lazy]:
    """The stored tensors that no quantised one replaces, such as norms, biases and towers for images."""
    stacks = {name.rpartition(".")[0] for name, x in assembly.ordinary.items() if x.is_routed and x.conversion}
    replaced = {assembly.stored(name) for name in (*stacks, *(f"{layer}.weight" for layer in layers))}
    files = map(stored.as_lazy, sources.weight_files(folder))
    return {name: tensor for file in files for name, tensor in file.items() if name not in replaced}


def _selectors(assembly: Assembly, name: str, is_expert: bool) -> list[str]:
    """vLLM knows a layer by its stored name, and transformers by its name in memory. One pattern serves all experts."""
    names = [name, *spellings(assembly.stored(name))]
    if not is_expert:
        return names
    pieces = (each.rsplit(".", 2) for each in names)
    return [rf"re:{re.escape(experts)}\.\d+\.{part}$" for experts, _, part in pieces]


def _targets(assembly: Assembly, layers: Mapping[str, Linear]) -> dict[Conversion, list[str]]:
    """The most usual recipe is the first, unless experts have another: transformers reads them by the first."""
    named: dict[Conversion, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        named[layer.conversion] += _selectors(assembly, name, layer.is_expert)
    of_experts = {layer.conversion for layer in layers.values() if layer.is_expert}
    order = sorted(named, key=lambda conversion: (conversion not in of_experts, -len(named[conversion])))
    return {conversion: list(dict.fromkeys(named[conversion])) for conversion in order}


def _ignored(assembly: Assembly, kept: Mapping[str, Lazy]) -> list[str]:
    """Every matrix that stays as it is, since what is a linear differs between engines. Routers are an example."""
    found = [f"re:{re.escape(each)}\\." for each in _outermost(assembly.skipped, kept)]
    for name, layer in assembly.ordinary.items():
        for part in () if layer.conversion else _parts(name, layer.is_routed):
            found += _selectors(assembly, part, layer.is_routed)
    patterns = [re.compile(each.removeprefix("re:")) for each in set(found) if each.startswith("re:")]
    for name, tensor in kept.items():
        owner, _, key = name.rpartition(".")
        if key == "weight" and len(tensor.shape) == 2 and not any(pattern.match(owner) for pattern in patterns):
            found += spellings(owner)
    return list(dict.fromkeys(found))


def _outermost(skipped: Collection[str], stored: Collection[str]) -> list[str]:
    """The largest modules that hold only skipped tensors."""

    def parents(name: str) -> list[str]:
        return [name.rsplit(".", up)[0] for up in range(name.count("."), 0, -1)]

    needed = {parent for name in set(stored).difference(skipped) for parent in parents(name)}
    found = (next((parent for parent in parents(name) if parent not in needed), None) for name in skipped)
    return [spelling for each in dict.fromkeys(found) if each for spelling in (each, f"model.{each}")]


def _shown(tensors: Mapping[str, Lazy], progress: Progress) -> dict[str, Lazy]:
    total = sum(map(writing.size_of, tensors.values()))

    def counted(tensor: Lazy) -> Lazy:
        def load() -> torch.Tensor:
            progress.advance(100 * writing.size_of(tensor) / total)
            return tensor.load()

        return dataclasses.replace(tensor, load=load)

    return {name: counted(tensor) for name, tensor in tensors.items()}
