"""A model that transformers loads whole, for the tasks that run its own forward. `quantize` then swaps its linears."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.models import pretrained, relative_positions, stored_whole
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.importer.exporting import export
from scaledmm.importer.graphs.editing import mutates
from scaledmm.importer.graphs.trace import Trace
from scaledmm.quantisation import modules
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.plans import Plan

Samples = Iterable[Mapping[str, Any]]  # the keywords of each call of a calibration


def check_config(folder: Path, quantize: str | None) -> None:
    if read_quantisation(folder, Fields.read(folder / "config.json")) and quantize:
        raise InputError(f"{folder} is quantised already; quantize applies only to an ordinary checkpoint")


def loaded(folder: Path, class_name: str, choices: Choices) -> Any:
    """In float32 by default, whatever is stored: a CPU is no faster in float16, and it overflows."""
    check_config(folder, choices.quantize)
    stored = read_quantisation(folder, Fields.read(folder / "config.json"))
    if choices.activations and not stored:
        raise InputError(f"activations applies only to stored 4-bit weights, and {folder} has none; use quantize")
    stored = stored.with_int8_activations() if stored and choices.activations else stored
    fill = functools.partial(stored_whole.fill, folder=folder, quantisation=stored) if stored else None
    model = pretrained.loaded(folder, class_name, getattr(torch, choices.dtype or "float32"), None, fill)
    model.config.use_cache = False
    relative_positions.tabulate(model)
    return model


def quantised(model: Any, plan: Plan, samples: Samples | None, heads: Mapping[str, Conversion | None]) -> Any:
    """Unless the plan names them, `heads` get their own conversions, and embeddings none but that of a tied head."""
    if plan.recipe is None and not any(heads.values()):
        return model
    tied = {id(getattr(model.get_submodule(name), "weight", None)): each for name, each in heads.items()}
    tables = {name: tied.get(id(x.weight)) for name, x in model.named_modules() if isinstance(x, nn.Embedding)}
    return modules.by_plan(model, plan, samples, {**heads, **tables})


def tolerance(model: Any) -> float:
    """For a trial's relative error. Last bits change how the activations of a quantised layer are rounded."""
    is_quantised = any(isinstance(module, stored_whole.StoredLinear) for module in model.modules())
    return 1e-4 if model.dtype == torch.float32 and not is_quantised else 5e-2


class Holder(nn.Module):
    """Holds a model's parts and not the model, so that its layers keep their names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for name, part in model.named_children():
            self.add_module(name, part)
        vars(self)["whole"] = model

    whole: Any


def traced(module: nn.Module, inputs: Mapping[str, torch.Tensor], sizes: Mapping[str, Any] | None) -> Trace:
    """One export serves every size: the runtime makes these inputs itself, and no model branches on a size of 1."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        exported = export.export(module, (), inputs, sizes)
    exported.graph.eliminate_dead_code()
    exported.graph_module.recompile()
    return export.trace(exported, functional=not any(map(mutates, exported.graph.nodes)))
