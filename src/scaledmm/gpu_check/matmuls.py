"""A module that makes scaled matmul calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.gpu_check.calls import RECIPES, Call


class Matmuls(torch.nn.Module):
    """Makes each call in a layer of its own, and returns the tuple of their results.

    `constant` names the operands that are buffers, with their scales: "b", "a", "ab" or "". The bias goes with B.
    The other tensors are the module's inputs. `constant` and `form` (see `Call.run`) may be lists, one for each call.
    """

    def __init__(
        self, calls: Sequence[Call], constant: str | Sequence[str] = "b", form: str | Sequence[str] = "functional"
    ) -> None:
        super().__init__()
        self.calls = list(calls)
        constants, forms = ([x] * len(self.calls) if isinstance(x, str) else x for x in (constant, form))
        self.layers: Any = torch.nn.ModuleList(_Layer(*each) for each in zip(self.calls, constants, forms, strict=True))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, start = [], 0
        for layer in self.layers:
            results.append(layer(*inputs[start : start + len(layer.input_names)]))
            start += len(layer.input_names)
        return tuple(results)

    def inputs(self, calls: Sequence[Call] | None = None) -> tuple[Tensor, ...]:
        """The arguments that make the module's own calls, or others that share its constants."""
        pairs = zip(self.layers, calls or self.calls, strict=True)
        return tuple(_tensors(call)[name] for layer, call in pairs for name in layer.input_names)

    def export(self, dynamic_m: bool = False) -> torch.export.ExportedProgram:
        if not dynamic_m:
            return torch.export.export(self, self.inputs())
        # Enough rows that no size is 1, which export would fix, and that only M's own axes equal M.
        pairs = zip(self.calls, self.layers, strict=True)
        calls = [call if "a" in layer.constant else call.with_rows(261) for call, layer in pairs]
        shapes = torch.export.ShapesCollection()
        for index, (call, layer) in enumerate(zip(calls, self.layers, strict=True)):
            if "a" not in layer.constant:
                _mark_dynamic(shapes, call, index)
        return torch.export.export(self, self.inputs(calls), dynamic_shapes=shapes)


def _mark_dynamic(shapes: torch.export.ShapesCollection, call: Call, index: int) -> None:
    rows, scale = torch.export.Dim(f"rows_{index}"), call.scale_a[0]
    shapes[call.a] = {0: rows}
    if RECIPES[call.recipe].a == (5,):
        shapes[scale] = {1: torch.export.Dim(f"row_blocks_{index}")}
    elif call.recipe != "tensorwise":
        shapes[scale] = {0: torch.export.Dim(f"scales_{index}") if call.swizzle else rows}


def _tensors(call: Call) -> dict[str, Tensor]:
    named = {"a": call.a, **{f"a_scale_{level}": scale for level, scale in enumerate(call.scale_a)}}
    named |= {"b": call.b, **{f"b_scale_{level}": scale for level, scale in enumerate(call.scale_b)}}
    return named if call.bias is None else named | {"bias": call.bias}


class _Layer(torch.nn.Module):
    def __init__(self, call: Call, constant: str, form: str) -> None:
        super().__init__()
        self.constant, self.form, self.levels = constant, form, len(call.scale_a)
        self.recipe, self.settings = call.recipe, (call.swizzle, call.result, call.fast_accum)
        self.input_names = [name for name in _tensors(call) if name[0] not in constant]
        for name, tensor in _tensors(call).items():
            if name not in self.input_names:
                self.register_buffer(name, tensor)

    def forward(self, *inputs: Tensor) -> Any:
        given = dict(zip(self.input_names, inputs, strict=True))

        def get(name: str) -> Any:
            return given[name] if name in given else getattr(self, name, None)

        of_a, of_b = ([get(f"{side}_scale_{level}") for level in range(self.levels)] for side in "ab")
        swizzle, result, fast_accum = self.settings
        call = Call(self.recipe, get("a"), get("b"), of_a, of_b, swizzle, get("bias"), result, fast_accum)
        return call.run(self.form)
