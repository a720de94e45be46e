"""Any model against its original, by the distance between their outputs."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from scaledmm import runtime
from scaledmm.errors import Error, InputError
from scaledmm.evaluation import originals, ranking
from scaledmm.evaluation.reports import DistanceReport, Layer, Output, nan_first
from scaledmm.evaluation.subjects import Subject
from scaledmm.runtime import host, tensor_files, trees
from scaledmm.runtime.llm.language_model import LanguageModel

_Outputs = dict[str, Tensor]  # by their paths in a result
_NARROW = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Files:
    """One call's inputs, as `scaledmm run` takes them."""

    paths: Sequence[Path]


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def compared(subject: Subject, against: Any, inputs: Any) -> DistanceReport:
    model = subject.opened
    if isinstance(model, LanguageModel):
        raise InputError("a language model is evaluated on a text; leave the inputs out")
    calls = _calls(inputs, model)
    with originals.in_inference(model):
        got = [_outputs(model, call, "the model") for call in calls]
    original = originals.module(against, with_head=any("logits" in name for name in got[0]))
    calls = [_for_original(call, model, original) for call in calls]

    def run() -> list[_Outputs]:
        with originals.in_inference(original):
            return [_outputs(original, call, "the original") for call in calls]

    wanted = [_matched(*both) for both in zip(got, run(), strict=True)]

    def distance() -> float:
        """Of the original as it now runs."""
        return _worst(measured(map(_matched, got, run()), wanted)).distance

    layers: tuple[Layer, ...] = ()
    if subject.ranked:
        with originals.in_inference(model):
            layers = ranking.one_at_a_time(ranking.pairs(subject.quantised_module(), original), distance)
    outputs = measured(got, wanted)
    return DistanceReport(_worst(outputs).distance, _worst(outputs).cosine, outputs, layers)


def _calls(inputs: Any, model: Any) -> list[_Call]:
    if isinstance(inputs, Files):
        return [_from_files(inputs, model)]
    calls = inputs if isinstance(inputs, list) else [inputs]
    if not calls or not all(isinstance(call, (tuple, Mapping, Tensor, np.ndarray)) for call in calls):
        raise InputError(f"inputs is {inputs!r:.80}; it must be a tuple of arguments, a dict, or a list of those")
    return [
        _Call((), dict(call)) if isinstance(call, Mapping) else _Call(call if isinstance(call, tuple) else (call,), {})
        for call in calls
    ]


def _from_files(files: Files, model: runtime.Model) -> _Call:
    signature = model._signature
    arrays = map(host.aligned_copy, tensor_files.read_inputs(files.paths, signature.inputs))
    tensors = (
        torch.from_numpy(array).view(getattr(torch, spec.dtype.name))
        for array, spec in zip(arrays, signature.inputs, strict=True)
    )
    values = [trees.unflatten(tree, tensors, {}) for tree in signature.arguments.children]
    named = list(zip(map(str, signature.arguments.keys), values, strict=True))
    return _Call(tuple(values[: signature.positional]), dict(named[signature.positional :]))


def _for_original(call: _Call, model: Any, original: torch.nn.Module) -> _Call:
    """The model may be in a narrower type than the original, or have wrapped one of transformers' in another order."""
    args, kwargs = pytree.tree_map_only(np.ndarray, torch.tensor, (call.args, call.kwargs))
    if weight := [each for each in original.parameters() if each.is_floating_point()][:1]:
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(weight[0].device), (args, kwargs))
    if weight and all(each.dtype not in _NARROW for each in original.parameters()):
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype in _NARROW else x, (args, kwargs))
    if isinstance(model, runtime.Model) and hasattr(original, "from_pretrained"):
        named = dict(zip(map(str, model._signature.arguments.keys), args, strict=False))
        if named.keys() <= inspect.signature(original.forward).parameters.keys():
            return _Call((), named | kwargs)
    return _Call(args, kwargs)


def _outputs(model: Any, call: _Call, which: str) -> _Outputs:
    """The floating-point ones. The model gets copies of the inputs, since it may write to them."""
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (call.args, call.kwargs))
    try:
        result = model(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{which} fails on these inputs: {cause}") from error
    leaves = pytree.tree_leaves_with_path(dict(result) if isinstance(result, Mapping) else result)
    tensors = {_name(path): torch.as_tensor(x) for path, x in leaves if isinstance(x, (Tensor, np.ndarray))}
    if not (found := {name: x.to("cpu", copy=True) for name, x in tensors.items() if x.is_floating_point()}):
        raise InputError(f"{which} gives no floating-point tensor to compare; evaluate it up to its logits")
    return found


def _name(path: Sequence[Any]) -> str:
    return "".join(["output", *(f".{str(key).strip('[].' + chr(39))}" for key in path)])


def _matched(got: _Outputs, wanted: _Outputs) -> _Outputs:
    """The original's outputs under the model's names, or else in order. The model may keep only the first of them."""
    found = {name: wanted[name] for name in got} if got.keys() <= wanted.keys() else None
    found = found or dict(zip(got, wanted.values(), strict=False))
    if [x.shape for x in found.values()] != [x.shape for x in got.values()]:
        ours, theirs = (", ".join(str(list(x.shape)) for x in each.values()) for each in (got, wanted))
        raise InputError(f"the model gives {ours}, but the original {theirs}; give the original that it was made from")
    return found


def measured(got: Iterable[_Outputs], wanted: Iterable[_Outputs]) -> tuple[Output, ...]:
    """Each output, over all the calls together."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))
    for ours, theirs in zip(got, wanted, strict=True):
        for name in ours:
            x, y = ours[name].double().flatten(), theirs[name].double().flatten()
            counted = y.isfinite() | ((x != y) & ~(x.isnan() & y.isnan()))  # such as a mask's equal infinities
            x, y = x[counted], y[counted]
            sums[name] += torch.stack([(x - y).square().sum(), x @ y, x @ x, y @ y])
    return tuple(
        Output(name, (error / yy).sqrt().item(), (xy / (xx * yy).sqrt()).item()) if error else Output(name, 0.0, 1.0)
        for name, (error, xy, xx, yy) in sums.items()
    )


def _worst(outputs: Iterable[Output]) -> Output:
    return min(outputs, key=lambda output: nan_first(output.distance))
