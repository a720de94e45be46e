"""The `torch.compile` back end: the matmuls and the ops around them go to IREE, and the rest stays in PyTorch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule

from scaledmm.dynamo import partition, pieces, preparation, snapshots
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer import out_overloads, workarounds

_NO_DERIVATIVE = "derivative for aten::_scaled_"


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` may hold target, kernels, threads and v1_scales, as `scaledmm.compile` takes them."""
    if mode not in (None, "default"):
        raise InputError(f"the scaledmm back end has no mode {mode!r}; leave it out")
    compiler = functools.partial(_compile, pieces.Settings.read(options or {}))
    try:
        with warnings.catch_warnings(), out_overloads.rewritten(graph):
            warnings.filterwarnings("ignore", "Error detected in torch::autograd::NotImplemented")
            compiled = aot_autograd(fw_compiler=compiler, decompositions=workarounds.DECOMPOSITIONS)(
                graph, example_inputs
            )
    except RuntimeError as error:
        if _NO_DERIVATIVE not in str(error):
            raise
        return _refuse_gradients  # raising here would bury the message in one of Dynamo's
    return snapshots.watching_subclasses(compiled, example_inputs)


def _compile(settings: pieces.Settings, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """`module` is functional, and tensor subclasses are opened up in it."""
    preparation.prepare(module.graph)
    metadata = TracingContext.get().fw_metadata
    weights = preparation.weights(module.graph, metadata.static_input_indices if metadata else ())
    return make_boxed_func(pieces.divided(partition.Partition(module, weights), settings))


def _refuse_gradients(*_: torch.Tensor) -> NoReturn:
    raise UnsupportedProgramError(
        "a scaled matmul has no derivative, but one here takes a tensor that requires a gradient; "
        "call the model under torch.no_grad(), or freeze it with requires_grad_(False)"
    )
