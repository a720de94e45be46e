"""Runs a program as the TOSA that `--emit tosa` writes, in Arm's reference model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from scaledmm.core.options import TOSA_OPS, Options
from scaledmm.core.weights import Array, number_type
from scaledmm.driver import emitting
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.exporter import reference_model
from scaledmm.formats import dtypes
from scaledmm.formats.rules import RULES, in_one_cast
from scaledmm.importer.exporting.snapshots import bytes_of
from scaledmm.importer.graphs.editing import following_only, outputs_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.tosa import arm_tools
from scaledmm.ops import registry

NAME = "Arm's TOSA reference model"


def chosen_op(tosa: bool | str, target: str, kernels: str) -> str | None:
    """What the option `tosa` of `verify` asks for."""
    if tosa not in (False, True, *TOSA_OPS):
        raise InputError(f"tosa is {tosa!r}; it must be True, False, or one of {', '.join(TOSA_OPS)}")
    if tosa and (target, kernels) != ("cpu", "tuned"):
        raise InputError(f"{NAME} has no target and no choice of kernels; leave those options out")
    return TOSA_OPS[0] if tosa is True else tosa or None


def run(
    trace: Trace, inputs: Sequence[Tensor], options: Options, tosa_op: str
) -> tuple[list[Tensor], list[Mapping[str, Any]]]:
    """The outputs, and for each matmul a row like a manifest's."""
    arm_tools.find("tosa_reference_model")
    emitted = emitting.to_tosa(trace, options, tosa_op)
    if emitted.changes_inputs:
        raise UnsupportedProgramError(
            "the TOSA takes a low-precision input in another form than the program does, so verify cannot pass it on; "
            "quantise it inside the program, or make it a weight"
        )
    rows: list[Mapping[str, Any]] = [
        {"op": registry.of_description(op).name, "layer": layer, "kernel": "TOSA", "sum_error": 0.0, **op.summary()}
        for layer, op in emitted.matmuls
    ]
    return results(emitted.text, inputs, [node.meta["val"].dtype for node in outputs_of(trace.graph)]), rows


def with_tosas_rule(trace: Trace) -> Graph:
    """The graph for eager under `tosa_cast`. Each quantiser that was recognised is one op, which names its rule."""
    copy = trace.copy()
    constant = following_only(copy.graph.nodes, copy.constants.keys() - copy.state.keys())
    for node in copy.graph.nodes:
        if getattr(node.target, "namespace", "") == "scaledmm" and node not in constant:
            node.args = tuple(in_one_cast(x) if isinstance(x, str) and x in RULES else x for x in node.args)
    return copy.graph


def results(
    text: str, inputs: Sequence[Tensor], types: Sequence[torch.dtype], state: Path | None = None
) -> list[Tensor]:
    """Of emitted TOSA, whose results have these types. Its variables are kept in the folder `state`."""
    text, shapes = reference_model.at_sizes(text, [x.shape for x in inputs])
    found = reference_model.run(text, list(map(_array, inputs)), len(types), state)
    return [torch.from_numpy(raw).view(t).reshape(shape) for raw, t, shape in zip(found, types, shapes, strict=True)]


def _array(tensor: Tensor) -> Array:
    raw = bytes_of(tensor).numpy()
    dtype = dtypes.BY_NAME[dtypes.name_of(tensor.dtype)]
    return raw.view(number_type(dtypes.I8 if dtype == dtypes.U8 else dtype)).reshape(tensor.shape)
