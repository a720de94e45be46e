"""`scaledmm.quantize`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scaledmm.core.progress import Progress
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.quantisation import calibration as calibrating
from scaledmm.quantisation import linears
from scaledmm.quantisation.conversions import CONVERSIONS, Conversion
from scaledmm.quantisation.convolutions import as_matrix, convolved, is_convolution
from scaledmm.quantisation.copies import copied
from scaledmm.quantisation.lazy import Lazy, torch_dtype
from scaledmm.quantisation.plans import Plan
from scaledmm.quantisation.replacements import QuantisedConvolution, QuantisedEmbedding, QuantisedLinear, is_conv1d
from scaledmm.quantisation.weights import QuantisedWeight

_FOR_EMBEDDINGS = CONVERSIONS["mxint8a8"]  # a narrower lookup would be no faster, and no calibration could mend it
_Tensors = dict[str, Tensor]


def quantize(
    module: nn.Module,
    recipe: str,
    *,
    calibration: Iterable[Any] | None = None,
    skip: Iterable[str] = (),
    layers: Mapping[str, str] | None = None,
) -> nn.Module:
    """A copy of `module` with its linears, convolutions and embeddings quantised, which exports and compiles.

    Args:
        recipe: Such as "mxint8a8", "mxfp6a8", "nvfp4a8", "fp8" or "mxfp8".
        calibration: Inputs on which each layer is rounded to keep its output. Each is a tuple of arguments, a dict of
            keyword arguments, or one tensor.
        skip: The names, or shell patterns, of modules to leave as they are.
        layers: Other recipes for the modules of these names or patterns.
    """
    if not isinstance(module, nn.Module) or recipe is None:
        raise InputError('quantize takes a torch.nn.Module and a recipe, as in quantize(module, "mxint8a8")')
    return by_plan(module, Plan.of(recipe, skip, layers), calibration)


def by_plan(
    module: nn.Module, plan: Plan, calibration: Iterable[Any] | None, spared: Mapping[str, Conversion | None] = {}
) -> nn.Module:
    """The layers that are `spared` get the conversions given there, if any, unless the plan names them."""
    if found := _quantisable(module):
        plan.check_patterns(found, spared)
    if not (conversions := _conversions(found, plan, spared)):
        raise InputError(
            f"quantize would change no layer of this {type(module).__name__}; it takes each nn.Linear, Conv1D and "
            "nn.Embedding, and each nn.Conv1d and nn.Conv2d of one group and at least 16 channels, that is neither "
            "skipped nor quantised already, and that has no forward of its own"
        )
    with torch.no_grad():
        weights = {name: _checked_weight(name, found[name], conversions[name]) for name in conversions}
        calibrated = {} if calibration is None else _calibrated(module, found, weights, conversions, calibration)
        made: dict[tuple[object, ...], _Tensors] = {}
        replacements: dict[int, Any] = {}
        for name, conversion in conversions.items():
            if (key := (id(found[name].weight), is_conv1d(found[name]), conversion.format)) not in made:
                made[key] = _tensors(weights[name], name, conversion, calibrated, found[name].weight.device)
            replacements[id(found[name])] = _replacement(found[name], conversion, made[key])
        return _without_fast_paths(copied(module, replacements))


def _quantisable(module: nn.Module) -> dict[str, Any]:
    """Not the layers whose hooks or own code do more, nor `MultiheadAttention`'s, which it never calls."""

    def is_plain(each: nn.Module) -> bool:
        if each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each):
            return False
        is_known = type(each) is nn.Linear or is_conv1d(each) or (type(each) is nn.Embedding and not each.max_norm)
        return (is_known or is_convolution(each)) and type(each.weight) in (Tensor, nn.Parameter)

    return {name: each for name, each in module.named_modules() if is_plain(each)}


def _conversions(
    found: Mapping[str, Any], plan: Plan, spared: Mapping[str, Conversion | None]
) -> dict[str, Conversion]:
    """An embedding that is tied to a linear follows it, so that the two stay one."""

    def choose(name: str, usual: Conversion | None) -> Conversion | None:
        return plan.conversion_of(name, spared.get(name, usual), name in spared)

    chosen = {name: choose(name, plan.usual) for name, each in found.items() if not _is_embedding(each)}
    heads = {id(found[name].weight): conversion for name, conversion in chosen.items()}
    for name in filter(lambda name: _is_embedding(found[name]), found):
        chosen[name] = choose(name, heads.get(id(found[name].weight), _FOR_EMBEDDINGS))
    return {name: conversion.for_tosa for name, conversion in chosen.items() if conversion}


def _is_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding


def _checked_weight(name: str, module: Any, conversion: Conversion) -> Lazy:
    weight = module.weight.detach()
    if weight.is_meta or weight.dtype not in map(torch_dtype, HIGH_PRECISION) or not weight.numel():
        found = f"{weight.dtype} {list(weight.shape)} on {weight.device}"
        raise InputError(f"the weight of {name!r} is {found}; load it in float32, bfloat16 or float16, or skip it")
    if not weight.isfinite().all():
        raise InputError(f"the weight of {name!r} holds a NaN or an infinity; mend it, or skip that layer")
    weight = weight.T if is_conv1d(module) else as_matrix(weight) if is_convolution(module) else weight
    linears.stored_k(name, weight.shape[1], conversion.format)
    return Lazy(weight.dtype, tuple(weight.shape), lambda: weight.cpu().contiguous())


def _calibrated(
    module: nn.Module,
    found: Mapping[str, Any],
    weights: Mapping[str, Lazy],
    conversions: Mapping[str, Conversion],
    samples: Iterable[Any],
) -> dict[str, Lazy]:
    """The copy that runs shares the parameters, and has buffers of its own, which a call may change."""
    running = copied(module, {id(parameter): parameter for parameter in module.parameters()}).eval()
    looked_up = {id(each.weight) for each in found.values() if _is_embedding(each)}
    names = [name for name in conversions if id(found[name].weight) not in looked_up]
    product = calibrating.product_in(each for each in running.modules() if not _is_of_torch(each))
    for name in names:
        calibrating.divert(layer := running.get_submodule(name), name, product)
        if is_convolution(layer):
            layer.forward = functools.partial(convolved, layer, layer.forward)
    calls, kept = _calls(_without_fast_paths(running), samples), dict[str, Lazy]()
    with Progress() as progress:
        progress.stage("calibrating", 0)

        def keep(name: str, weight: QuantisedWeight, largest: float) -> None:
            kept.update({f"{name}.{key}": Lazy.of(x) for key, x in linears.from_calibration(weight, largest).items()})
            progress.advance(100 / len(names))

        calibrating.calibrate(
            calls, {name: calibrating.Layer(weights[name], conversions[name]) for name in names}, keep
        )
    return kept


def _is_of_torch(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _calls(module: nn.Module, samples: Any) -> list[functools.partial[object]]:
    def call(sample: Any) -> object:
        sample = copy.deepcopy(sample)  # each runs twice, and a module may change its input
        try:
            if isinstance(sample, Mapping):
                return module(**sample)
            return module(*sample) if isinstance(sample, (tuple, list)) else module(sample)
        except Exception as error:  # the user's module may raise anything
            raise InputError(f"the module fails on an input of the calibration: {error!r}") from error

    is_list = isinstance(samples, Iterable) and not isinstance(samples, (str, Mapping, Tensor))
    if not is_list or not (calls := [functools.partial(call, _detached(sample)) for sample in samples]):
        raise InputError(f"calibration is {samples!r:.80}; it must be a list of the module's inputs, as in [(x,), ...]")
    return calls


def _detached(sample: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.detach, sample)


def _tensors(
    weight: Lazy, name: str, conversion: Conversion, calibrated: Mapping[str, Lazy], device: torch.device
) -> _Tensors:
    layer = linears.quantised(weight, name, conversion.weight_only, calibrated)
    return {key: tensor.load().to(device) for key, tensor in layer.tensors.items()}


def _replacement(original: Any, conversion: Conversion, tensors: _Tensors) -> nn.Module:
    if _is_embedding(original):
        return QuantisedEmbedding(conversion.format, tensors, original).train(original.training)
    kind = QuantisedConvolution if is_convolution(original) else QuantisedLinear
    return kind(conversion.format, conversion.rule, tensors, original).train(original.training)


def _without_fast_paths(module: nn.Module) -> nn.Module:
    """PyTorch's fused encoder layer reads its linears' weights, and never calls them."""
    for each in module.modules():
        if isinstance(each, nn.TransformerEncoderLayer):
            each.activation_relu_or_gelu = 0
        elif isinstance(each, nn.TransformerEncoder):
            each.use_nested_tensor = False
    return module
