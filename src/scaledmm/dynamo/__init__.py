"""The `torch.compile` back end: the matmuls and the ops around them go to IREE, and the rest stays in PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from scaledmm.dynamo import partition, pieces, preparation
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer.exporting import out_overloads
from scaledmm.importer.rewrites import workarounds

_NO_DERIVATIVE = "derivative for aten::_scaled_"


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` may hold target, kernels, threads and v1_scales, as `scaledmm.compile` takes them."""
    if mode not in (None, "default"):
        raise InputError(f"the scaledmm back end has no mode {mode!r}; leave it out")
    compilers = _Compilers(pieces.Settings.read(options or {}), example_inputs)
    try:
        with warnings.catch_warnings(), out_overloads.rewritten(graph):
            warnings.filterwarnings("ignore", "Error detected in torch::autograd::NotImplemented")
            compiled: Callable[..., Any] = aot_autograd(
                inference_compiler=compilers.inference,
                fw_compiler=compilers.forward,
                bw_compiler=compilers.backward,
                decompositions=workarounds.DECOMPOSITIONS,
            )(graph, example_inputs)
    except RuntimeError as error:
        if _NO_DERIVATIVE not in str(error):
            raise
        return _refuse_gradients  # raising here would bury the message in one of Dynamo's
    return compiled


class _Compilers:
    """For the graphs that AOTAutograd makes of one of Dynamo's. They are functional, with tensor subclasses opened."""

    def __init__(self, settings: pieces.Settings, example_inputs: Sequence[Any]) -> None:
        self._settings = settings
        self._trained = {index for index, each in enumerate(example_inputs) if getattr(each, "requires_grad", False)}
        self._frozen: set[str] = set()  # the names of the forward graph's weights, and of their views

    def inference(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return self._compile(module, _weights(module))

    def forward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """A parameter that is being trained is no weight: it would have to be repacked after each step."""
        weights = {node for node in _weights(module) if preparation.input_index(node) not in self._trained}
        self._frozen = {node.name for node in preparation.with_views(module.graph, weights)}
        return self._compile(module, weights)

    def backward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Saved activations make a B here too, and their K counts the tokens. Only the forward graph knows them from
        weights, and Dynamo can no longer guard on a size."""
        preparation.prepare(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        return self._compile(module, preparation.of_fixed_size(node for node in inputs if node.name in self._frozen))

    def _compile(self, module: GraphModule, weights: set[Node]) -> Callable[..., Any]:
        return make_boxed_func(pieces.divided(partition.Partition(module, weights), self._settings))


def _weights(module: GraphModule) -> set[Node]:
    """Of a forward graph, which this prepares."""
    preparation.specialise(module.graph)
    preparation.prepare(module.graph)
    metadata = TracingContext.get().fw_metadata
    return preparation.weights(module.graph, metadata.static_input_indices if metadata else ())


def _refuse_gradients(*_: torch.Tensor) -> NoReturn:
    raise UnsupportedProgramError(
        "a scaled matmul has no derivative, but one here takes a tensor that requires a gradient; "
        "call the model under torch.no_grad(), or freeze it with requires_grad_(False)"
    )
