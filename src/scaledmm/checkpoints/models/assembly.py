"""A checkpoint as a module that can be exported: transformers' model, with our linears, experts and caches in it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.models import configs, skeleton
from scaledmm.checkpoints.models.layers import caches, rotation
from scaledmm.checkpoints.models.layers.attention import KVCache
from scaledmm.checkpoints.models.names import Names
from scaledmm.checkpoints.models.reader import SPARED, Reader
from scaledmm.checkpoints.models.step import Step
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.formats.formats import INT8_ACTIVATIONS
from scaledmm.quantisation.calibration import Layer
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.plans import Plan
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.options import of_checkpoint


@dataclass(frozen=True)
class Assembly:
    step: Step  # without its tensors
    tensors: dict[str, Lazy]  # by their names in `step`
    settings: settings.Settings
    layers: int
    ordinary: dict[str, Layer]  # the linears that are stored unquantised; an expert's is under its index
    stored: Callable[[str], str]  # from a name in `step` to the checkpoint's
    rearranged: set[str]  # those of `ordinary` that are not stored as a linear's weight
    skipped: list[str]  # the stored tensors that generating does not need

    def filled(self, make: Callable[[Lazy], Tensor]) -> Step:
        """The module, holding `make` of each tensor. Tied tensors stay one."""
        make = functools.cache(make)
        for name, tensor in self.tensors.items():
            owner, _, attribute = name.rpartition(".")
            module = self.step.get_submodule(owner)
            if hasattr(module, attribute):
                delattr(module, attribute)
            module.register_buffer(attribute, make(tensor))
        return self.step


def assemble(
    folder: Path,
    quantize: Plan | str | None,
    dtype_name: str | None,
    context: int | None = None,
    rows: int | None = None,
    activations: str | None = None,
    head: str | None = None,
    calibrated: Mapping[str, Lazy] = {},
) -> Assembly:
    """Checks the config against every tensor's name, type and shape. It reads no weight."""
    fields = Fields.read(folder / "config.json")
    config, quantisation = configs.read(fields), read_quantisation(folder, fields)
    plan = quantize if isinstance(quantize, Plan) else Plan.of(quantize)
    if quantisation and plan.recipe:
        raise InputError(f"{folder} is quantised already; quantize applies only to an ordinary checkpoint")
    if quantisation and activations:
        quantisation = quantisation.with_int8_activations()
    tensors, dtype = Tensors(folder), _dtype(fields, config.fields, dtype_name)
    if (layers := config.parsed.num_hidden_layers) > len(tensors):
        raise config.fields.invalid("num_hidden_layers", f"is {layers}, but there are only {len(tensors)} tensors")
    whole = skeleton.original(config, dtype)
    with configs.refusals_explained(fields):
        names = Names(whole, tensors, config.wrapped)
    model = skeleton.build(config, dtype, whole)
    reader = Reader(model, config, tensors, names, quantisation, plan, dtype, head, calibrated)
    found = reader.read()
    if plan.recipe and not any(layer.conversion for layer in reader.ordinary.values()):
        raise InputError(f"quantize would change no layer of {folder}; skip fewer of its linears, if it has any")
    plan.check_patterns(reader.ordinary, set(filter(SPARED.fullmatch, reader.ordinary)))
    if activations and not any(getattr(module, "rule", None) == INT8_ACTIVATIONS for module in model.modules()):
        raise InputError(
            f"activations applies only to stored 4-bit weights, and {folder} has none; "
            "for an ordinary checkpoint, set quantize to nvfp4a8 or mxfp4a8"
        )
    skipped = _skip_the_rest(tensors, names, config)

    stateful = {name: module for name, module in model.named_modules() if isinstance(module, caches.Cache)}
    rows, context = caches.capacity(list(stateful.values()), config.context, rows, context)
    if quantisation and quantisation.cache and not any(isinstance(each, KVCache) for each in stateful.values()):
        raise config.fields.unsupported("model_type", "this architecture with a quantised KV cache")
    for name, cache in stateful.items():
        found |= {f"{name}.{key}": tensor for key, tensor in cache.state(rows, context).items()}
    switch = rotation.switch_of(config.parsed, context)
    # A low-precision cache must round exactly the keys that eager rounds.
    fused = config.architecture.fused_rotation and switch is None and not (quantisation and quantisation.cache)
    with configs.refusals_explained(config.fields):
        found |= _tabulate_angles(model, lambda rotary: rotation.Angles(rotary, dtype, context, switch, fused))

    rewind = min(cache.rewind(context) for cache in stateful.values())
    chunk = min(cache.most_tokens(context) for cache in stateful.values())
    generation = settings.Settings(
        *(context, config.parsed.vocab_size, *settings.special_tokens(folder), rows, chunk, rewind, switch),
        skipped={what: len(each) for what, each in skipped.items()},
        defaults=of_checkpoint(folder),
        own_context=config.context,
    )
    layout = reader.stored, reader.rearranged, [name for each in skipped.values() for name in each]
    return Assembly(Step(model, context, switch, fused), found, generation, layers, reader.ordinary, *layout)


def _skip_the_rest(tensors: Tensors, names: Names, config: configs.ModelConfig) -> dict[str, list[str]]:
    """The tensors that generating does not need, by what they are. Any other that is unused is an error."""
    kinds: dict[str, Callable[[str], object]] = {
        "extra prediction layers": re.compile(config.prediction_layers).match,
        "towers for images or sound": names.is_in_a_tower,
        "tensors that transformers ignores": names.is_ignored,
    }
    skipped = {what: found for what, is_one in kinds.items() if (found := tensors.skip(is_one))}
    tensors.check_all_used()
    return skipped


def _dtype(whole: Fields, text: Fields, given: str | None) -> torch.dtype:
    named = [(config, key) for config in (whole, text) for key in ("dtype", "torch_dtype") if config.values.get(key)]
    config, key = named[0] if named else (whole, "dtype")
    name = given or config.get(key, str, default="float32")
    if name not in [dtype.name for dtype in HIGH_PRECISION]:
        raise config.unsupported(key, "a model in this type", "pass dtype=torch.float32")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _tabulate_angles(model: Any, tabulate: Callable[[Any], rotation.Angles]) -> dict[str, Lazy]:
    found: dict[str, Lazy] = {}
    for name, module in list(model.named_modules()):
        if rotation.is_rotary(module):
            model.set_submodule(name, angles := tabulate(module))
            found |= {f"{name}.{key}": table for key, table in angles.tables.items()}
    return found
