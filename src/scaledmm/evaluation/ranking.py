"""Ranks quantised layers by the harm that each does alone, in a model that is otherwise the original."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from scaledmm.core.progress import Progress
from scaledmm.errors import InputError
from scaledmm.evaluation.reports import Layer, nan_first

_PROBES = 8  # backward passes for each batch; with 16 texts, an estimate is good to about an eighth
_WIDE = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Pair:
    name: str
    modules: tuple[tuple[Module, Module], ...]  # the original and the quantised one, and those tied to them
    dtype: torch.dtype | None  # of the quantised model's activations, where its parameters tell it

    @contextlib.contextmanager
    def replaced(self, result: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
        """In this block, the original's layer gives `result` of its own output and the quantised layer's."""

        def hook(quantised: Module, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any], own: Tensor) -> Tensor:
            args, kwargs = pytree.tree_map_only(Tensor, functools.partial(self._as_input, quantised), (args, kwargs))
            with torch.no_grad():
                output = quantised(*args, **kwargs)
            return result(own, output.to(own))

        with contextlib.ExitStack() as hooks:
            for original, quantised in self.modules:
                hooks.enter_context(
                    original.register_forward_hook(functools.partial(hook, quantised), with_kwargs=True)
                )
            yield

    def _as_input(self, quantised: Module, x: Tensor) -> Tensor:
        device = next(iter(quantised.state_dict().values())).device
        return x.detach().to(device, self.dtype if x.is_floating_point() else None)


def pairs(quantised: Module, original: Module) -> list[Pair]:
    """A module that the original lacks is a part of its owner, as each linear of the experts is.

    Tied layers are one pair, named as the last of them, which is the head.
    """
    theirs = dict(original.named_modules())
    # Of a checkpoint with towers for images, only the language model is quantised.
    theirs = {name.replace("model.language_model.", "model.", 1): module for name, module in theirs.items()} | theirs
    tied: dict[int, dict[str, tuple[Module, Module]]] = {}
    dtype = next((each.dtype for each in quantised.parameters() if each.dtype in _WIDE), None)
    for name in (name for name, module in quantised.named_modules() if _is_quantised(module)):
        owner = name if name in theirs else name.rpartition(".")[0]
        is_found = name in theirs or (owner in theirs and (owner or len(theirs) == 1))
        if not is_found or isinstance(original, torch.fx.GraphModule):
            raise InputError(f"the original calls no module {name!r}; ranking needs the module that was quantised")
        weight = getattr(theirs[owner], "weight", theirs[owner])
        tied.setdefault(id(weight), {})[owner] = theirs[owner], quantised.get_submodule(owner)
    if not tied:
        raise InputError("the model has no quantised layer to rank; give a recipe (--quantize), or a quantised module")
    return [Pair(list(named)[-1], tuple(named.values()), dtype) for named in tied.values()]


def one_at_a_time(layers: Sequence[Pair], harm: Callable[[], float]) -> tuple[Layer, ...]:
    """`harm` runs the original, once for each layer."""
    harms = []
    with Progress() as progress:
        progress.stage("ranking layers", 0)
        for layer in layers:
            with layer.replaced(lambda _, quantised: quantised):
                harms.append(harm())
            progress.advance(100 / len(layers))
    return _ranked(layers, harms)


def by_estimate(
    layers: Sequence[Pair], logits_of: Callable[[Tensor], Tensor], batches: Sequence[Tensor]
) -> tuple[Layer, ...]:
    """The mean KL that each layer would cause, to second order, from a few backward passes for all of them.

    A layer's error moves the logits by d, which costs a KL of d.T @ F @ d / 2, where F is the softmax's Fisher matrix.
    For a random probe v whose covariance is F, that is the mean of (v @ d)**2 / 2. Each error is added to its layer's
    output with a weight of zero, so v @ d is the gradient of v @ logits by that weight.
    """
    generator, sums, tokens = torch.Generator().manual_seed(0), torch.zeros(len(layers), dtype=torch.float64), 0
    with Progress() as progress, torch.inference_mode(False), torch.enable_grad():
        progress.stage("ranking layers", 0)
        for ids in batches:
            weights = torch.zeros(len(layers), len(ids), 1, requires_grad=True)
            with contextlib.ExitStack() as hooks:
                for layer, weight in zip(layers, weights, strict=True):
                    hooks.enter_context(layer.replaced(functools.partial(_with_error, weight)))
                logits = logits_of(ids.clone()).float()
            roots = logits.detach().softmax(-1).sqrt_()
            for _ in range(_PROBES):
                (moved,) = torch.autograd.grad(logits, weights, _probe(roots, generator), retain_graph=True)
                sums += moved.square().sum((1, 2))
                progress.advance(100 / (_PROBES * len(batches)))
            tokens += logits.shape[0] * logits.shape[1]
            del logits, roots  # and the graph, before the next batch makes its own
    return _ranked(layers, (sums / (2 * _PROBES * tokens)).tolist())


def _with_error(weights: Tensor, own: Tensor, quantised: Tensor) -> Tensor:
    """There is one weight for each text. An error that is not finite would spoil every other layer's estimate."""
    error = (quantised - own.detach()).reshape(len(weights), -1).nan_to_num(2.0**15, 2.0**15, -(2.0**15))
    return own + (weights.to(own) * error).reshape(own.shape)


def _probe(roots: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is diag(p) - p p.T, for the probabilities p of which these are the square roots."""
    signs = torch.empty_like(roots).random_(2, generator=generator).mul_(2).sub_(1)
    return signs.addcmul_(roots, torch.linalg.vecdot(signs, roots)[..., None], value=-1).mul_(roots)


def _is_quantised(module: Module) -> bool:
    """Our layers hold scales, and torchao's a weight of a class of its own."""
    weight = getattr(module, "weight", None)
    is_subclass = isinstance(weight, Tensor) and type(weight) not in (Tensor, torch.nn.Parameter)
    return is_subclass or (isinstance(weight, Tensor) and isinstance(getattr(module, "scales", None), Tensor))


def _ranked(layers: Sequence[Pair], harms: Iterable[float]) -> tuple[Layer, ...]:
    found = (Layer(layer.name, harm) for layer, harm in zip(layers, harms, strict=True))
    return tuple(sorted(found, key=lambda layer: nan_first(layer.harm)))
