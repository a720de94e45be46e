"""The tensors that a comparison runs on, in the order of the program's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from scaledmm.errors import InputError
from scaledmm.importer.exporting import signatures
from scaledmm.importer.graphs.trace import Trace
from scaledmm.runtime import host, tensor_files, trees


def from_call(trace: Trace, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> list[Tensor]:
    if args is None and kwargs is None:
        assert trace.exported is not None
        if not trace.exported.example_inputs:
            raise InputError("the program holds no example inputs; pass some as args, or with --input")
        args, kwargs = trace.exported.example_inputs
    return _checked(trace, trees.flatten(trace.signature, tuple(args or ()), dict(kwargs or {})))


def from_files(trace: Trace, paths: Sequence[Path]) -> list[Tensor]:
    return _checked(trace, tensor_files.read_inputs(paths, trace.signature.inputs))


def _checked(trace: Trace, values: Sequence[Any]) -> list[Tensor]:
    """Refuses a bad call before anything is compiled."""
    tensors = [
        _tensor(value, host.TensorTypes(spec)) for value, spec in zip(values, trace.signature.inputs, strict=True)
    ]
    shapes = [tensor.shape for tensor in tensors]
    trace.signature.bind(shapes)
    assert trace.exported is not None
    try:
        signatures.from_exported(trace.exported).bind(shapes)
    except InputError as error:
        cause = "the exported graph, which the model is compared with, is held by torchao to one side of 128 rows"
        raise InputError(f"{cause}: {error}") from None
    return tensors


def _tensor(value: Any, types: host.TensorTypes) -> Tensor:
    if isinstance(value, Tensor):
        host.dense_tensor(value, types)  # only its checks: eager may depend on the strides
        return value.detach().cpu()
    array = host.aligned_copy(host.dense_array(value, types))
    return types.as_torch(array.reshape(-1).view(np.uint8), array.shape)
