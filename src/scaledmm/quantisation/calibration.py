"""Rounds a model's layers one after another, each by the inputs that it really gets.

Every sample runs twice, through the original model and through the one that is quantised so far. Each run is a
coroutine that waits at each layer. Once all wait, that layer is rounded, and they go on. So this knows nothing of the
model's structure, and memory holds the samples' activations and one layer in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from scaledmm.errors import InputError
from scaledmm.formats.rules import RULES
from scaledmm.quantisation import rounding
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.rounding import gptq
from scaledmm.quantisation.statistics import Statistics
from scaledmm.quantisation.weights import QuantisedWeight, row_steps
from scaledmm.reference.linears import quantised

Product = Callable[[str, Tensor], Tensor]  # of the named layer's weight with inputs [..., K]
Keep = Callable[[str, QuantisedWeight, float], None]  # takes a layer's name, its weight, and its largest input


@dataclass(frozen=True)
class Layer:
    weight: Lazy
    conversion: Conversion | None  # None keeps the weight as it is
    is_calibrated: bool = True  # if not, it is rounded as without calibration
    is_routed: bool = False  # whether the two runs may give it other tokens, as they do an expert


@dataclass(frozen=True)
class _Request:
    name: str
    x: Tensor


def device() -> torch.device:
    """Where the products, the statistics and the rounding run."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def product_in(modules: Iterable[torch.nn.Module]) -> Product:
    """What a model calls in place of a layer's matmul, while it is calibrated.

    `modules` are those on which a run may keep something for later. It finds that again, whatever other runs put there.
    """
    places: list[dict[str, Any]] = [place for module in modules for place in (vars(module), module._buffers)]

    def product(name: str, x: Tensor) -> Tensor:
        kept = list(map(dict, places))
        result: Tensor = getcurrent().parent.switch(_Request(name, x))
        for place, own in zip(places, kept, strict=True):
            place.update(own)
        return result

    return product


def divert(module: Any, name: str, to: Product) -> None:
    """Has a linear leave its matmul to `to`."""

    def forward(input: Tensor) -> Tensor:
        return to(name, input) if module.bias is None else to(name, input) + module.bias

    module.forward = forward


def calibrate(samples: Sequence[Callable[[], object]], layers: Mapping[str, Layer], keep: Keep) -> None:
    """Each sample calls the model. `keep` gets every layer that has a conversion, once."""
    rounder, places = _Rounder(layers, keep, device()), {name: place for place, name in enumerate(layers)}
    runs = [greenlet(sample) for sample in samples for _ in ("original", "quantised")]
    with torch.no_grad():
        try:
            waiting = {index: request for index, run in enumerate(runs) if (request := _resumed(run))}
            while waiting:
                name = min((request.name for request in waiting.values()), key=places.__getitem__)
                inputs = {index: waiting.pop(index).x for index in sorted(waiting) if waiting[index].name == name}
                answer = rounder.answering(name, inputs)
                # Backwards, so that the runs leave the model's contexts in the reverse of the order of entering them.
                for index in sorted(inputs, reverse=True):
                    if request := _resumed(runs[index], answer(index, inputs.pop(index))):
                        waiting[index] = request
        finally:
            for run in filter(None, reversed(runs)):
                run.throw()
        for name in layers:
            rounder.finish(name)


def _resumed(run: greenlet, *answer: Tensor) -> _Request | None:
    request = run.switch(*answer)
    return None if run.dead else request


def _identity(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.is_inference() or x._version


class _Rounder:
    """Runs with an even index go through the original, and the next one is the same sample's other run."""

    def __init__(self, layers: Mapping[str, Layer], keep: Keep, device: torch.device) -> None:
        self._layers, self._keep, self._device = layers, keep, device
        self._left = {name for name, layer in layers.items() if layer.conversion}
        self._last: tuple[list[Tensor], object, Statistics] | None = None

    def answering(self, name: str, inputs: Mapping[int, Tensor]) -> Callable[[int, Tensor], Tensor]:
        """Rounds the layer, and gives the function for each run's product. A layer that runs again stays unrounded."""
        layer = self._layers[name]
        if other := {x.shape[-1] for x in inputs.values()} - {layer.weight.shape[1]}:
            raise InputError(f"the calibration gives {name} {other.pop()} inputs, not {layer.weight.shape[1]}")
        original = rounded = layer.weight.load().to(self._device, torch.float32)
        if name in self._left and layer.is_calibrated and (statistics := self._statistics(name, inputs)).rows:
            assert layer.conversion is not None
            found = gptq.rounded(original, layer.conversion, statistics)
            self._left.remove(name)
            self._keep(name, QuantisedWeight(found.elements.cpu(), found.scales.cpu()), statistics.largest)
            rounded = original if found.values is None else found.values

        def answer(index: int, x: Tensor) -> Tensor:
            result = self._as_quantised(x, layer) @ rounded.T if index % 2 else self._rows(x) @ original.T
            return result.reshape(*x.shape[:-1], len(original)).to(x)

        return answer

    def finish(self, name: str) -> None:
        """A layer that no sample reached, such as a rare expert, is rounded without statistics."""
        if name in self._left and (conversion := self._layers[name].conversion):
            values = self._layers[name].weight.load().cpu()
            self._keep(name, rounding.method(conversion.rounding)(values, conversion, None), 0)

    def _statistics(self, name: str, inputs: Mapping[int, Tensor]) -> Statistics:
        """Layers that read the same tensors one after another, such as q, k and v, share them."""
        layer, tensors = self._layers[name], list(inputs.values())
        key = layer.conversion and layer.conversion.rule, [_identity(x) for x in tensors]
        if self._last and self._last[1] == key:
            return self._last[2]
        self._last, statistics = None, Statistics.empty(layer.weight.shape[1], self._device)
        for index in filter(lambda index: index % 2, inputs):
            if inputs[index].numel():
                x, original = inputs[index], None if layer.is_routed else inputs.get(index - 1)
                paired = self._rows(original) if original is not None and original.shape == x.shape else None
                statistics.add(self._as_quantised(x, layer), paired)
                statistics.largest = max(statistics.largest, x.abs().max().item())
        if not (statistics.hessian.isfinite().all() and statistics.drift.isfinite().all()):
            raise InputError(f"the calibration gives {name} a NaN or an infinity; check the model on those inputs")
        self._last = tensors, key, statistics
        return statistics

    def _rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self._device, torch.float32)

    def _as_quantised(self, x: Tensor, layer: Layer) -> Tensor:
        """The activations as the layer will round them. Bytes lose too little to be worth the time."""
        rows, rule = self._rows(x), layer.conversion and layer.conversion.rule
        if not rule or RULES[rule].element.encoding is None or not len(rows):
            return rows
        if not RULES[rule].calibrated:
            return quantised(rows, rule).values().float()
        step = row_steps(rows)
        return quantised(rows / step, rule, rows.new_ones(1)).values().float() * step
