"""Calibrates a checkpoint on texts, and keeps its rounded weights in the cache."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm.checkpoints import samples
from scaledmm.checkpoints.choices import SELF, Choices
from scaledmm.checkpoints.files.fingerprints import fingerprint
from scaledmm.checkpoints.files.stored import as_lazy
from scaledmm.checkpoints.models.assembly import Assembly, assemble
from scaledmm.checkpoints.models.layers.rotation import Angles
from scaledmm.checkpoints.models.layers.routing import GroupedLinear
from scaledmm.checkpoints.models.step import Step
from scaledmm.core.progress import Progress
from scaledmm.core.weights import Weight
from scaledmm.driver import cache
from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.quantisation import calibration, linears
from scaledmm.quantisation.layers import Linear
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.weights import QuantisedWeight
from scaledmm.runtime.artifact import safetensors, staging
from scaledmm.runtime.artifact.manifest import MANIFEST, WEIGHTS

_MOST_BYTES_KEPT = 2 << 30  # of weights, from one sampled token to the next


def calibrated(folder: Path, choices: Choices) -> dict[str, Lazy]:
    """The tensors that `linears.quantised` takes from a calibration, by their layers' names and their own."""
    before = fingerprint(folder)

    def build(output: Path) -> None:
        _calibrate(folder, choices, output)
        if fingerprint(folder) != before:
            raise InputError(f"{folder} changed while it was calibrated; try again once nothing writes to it")

    key = cache.key(None, "calibration", repr((choices.plan, choices.calibration)), before)
    return cache.load_or_build(key, build, lambda entry: as_lazy(entry / WEIGHTS))


def _calibrate(folder: Path, choices: Choices, output: Path) -> None:
    longest = assemble(folder, None, "float32", rows=1).settings.context
    with Progress() as progress:
        if choices.calibration == SELF:
            assembly = assemble(folder, None, "float32", min(samples.SAMPLED_TOKENS, longest), samples.SAMPLED_TEXTS)
            step = _diverted(assembly, _plain_product(assembly))
            texts = samples.sampled(step, assembly.settings, folder, progress)
        else:
            texts = samples.cut(choices.calibration or (), folder, longest)
        # A cached op reads and writes in one go, so all the runs can share one row of the cache.
        assembly = assemble(folder, choices.plan, "float32", max(2, *map(len, texts)), rows=1)
        samples.check_ids(texts, assembly.settings.vocabulary)
        tables = (module for module in assembly.step.modules() if isinstance(module, Angles))  # hold a step's positions
        step = _diverted(assembly, calibration.product_in(tables))
        progress.stage("calibrating", start := 40 * (choices.calibration == SELF))
        tensors = _outline(assembly)
        with staging.explained(output), (output / WEIGHTS).open("wb") as file:
            sizes = (weight.nbytes for weight in tensors.values())
            offsets = itertools.accumulate(sizes, initial=file.write(safetensors.header(tensors, {})))
            places = dict(zip(tensors, offsets, strict=False))

            def keep(name: str, weight: QuantisedWeight, largest: float) -> None:
                for key, tensor in linears.from_calibration(weight, largest).items():
                    file.seek(places[f"{name}.{key}"])
                    file.write(tensor.contiguous().view(torch.uint8).numpy().data)
                    progress.advance((100 - start) / len(tensors))

            runs = [functools.partial(_run, step, text) for text in texts]
            with step.rotating():  # the runs end in any order, and each puts back the rotation that it found
                calibration.calibrate(runs, assembly.ordinary, keep)
            (output / MANIFEST).write_text(json.dumps({"calibration_of": folder.name}))


def _outline(assembly: Assembly) -> dict[str, Weight]:
    """The types and shapes of all that is kept, so that each layer can be written to its place once it is rounded."""
    return {
        f"{name}.{key}": Weight(dtypes.BY_NAME[dtypes.name_of(tensor.dtype)], tensor.shape, NotImplemented)
        for name, layer in assembly.ordinary.items()
        if layer.conversion
        for key, tensor in linears.rounded(layer.weight, name, layer.conversion).items()
    }


def _run(step: Step, text: Sequence[int]) -> None:
    ids = torch.tensor(text)
    step(ids, torch.arange(len(ids)), torch.zeros_like(ids), torch.tensor([0]), torch.full_like(ids, len(ids)))


def _diverted(assembly: Assembly, product: calibration.Product) -> Step:
    """The module, with every tensor but the weights of its linears, whose matmuls go to `product`."""
    tensors = dict(assembly.tensors)
    for name, module in assembly.step.named_modules():
        if isinstance(module, GroupedLinear):
            _divert_experts(module, name, product)
        elif name in assembly.ordinary:
            calibration.divert(module, name, product)
        else:
            continue
        for key in Linear.__annotations__.keys() - {"bias"}:
            tensors.pop(f"{name}.{key}", None)
    return dataclasses.replace(assembly, tensors=tensors).filled(lambda tensor: tensor.load())


def _divert_experts(module: Any, name: str, product: calibration.Product) -> None:
    def forward(x: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
        each = enumerate(x.tensor_split(ends[:-1].tolist()))
        result = torch.cat([product(f"{name}.{index}", rows) for index, rows in each if len(rows)])
        return result if module.bias is None else result + module.bias[owners]

    module.forward = forward


def _plain_product(assembly: Assembly) -> calibration.Product:
    kept: dict[str, Tensor] = {}
    room = _MOST_BYTES_KEPT

    def product(name: str, x: Tensor) -> Tensor:
        nonlocal room
        if (weight := kept.get(name)) is None:
            weight = assembly.ordinary[name].weight.load().to(calibration.device(), torch.bfloat16)
            if (room := room - weight.nbytes) >= 0:
                kept[name] = weight
        rows = x.to(weight.device)
        return torch.cat([rows @ panel.float().T for panel in weight.split(512)], -1).to(x)

    return product
