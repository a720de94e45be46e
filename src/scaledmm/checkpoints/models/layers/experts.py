"""Reads a layer's experts, which a checkpoint stores one by one or stacked, into grouped linears."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from scaledmm.checkpoints.models.layers import stored_linears
from scaledmm.checkpoints.models.layers.routing import Experts, GroupedLinear
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats.dtypes import U8
from scaledmm.quantisation import linears
from scaledmm.quantisation.calibration import Layer
from scaledmm.quantisation.lazy import Lazy, torch_dtype

if TYPE_CHECKING:
    from scaledmm.checkpoints.models.reader import Reader

_Grouped = tuple[GroupedLinear, dict[str, Lazy]]
_SCALARS = ("global_scale", "calibration", "input_global_scale")


@dataclass(frozen=True)
class ExpertsReader:
    reader: Reader
    name: str
    original: Any  # transformers' module, whose parameters are stacked, with the gate and up in one

    def read(self) -> tuple[Experts, dict[str, Lazy]]:
        original, tensors = self.original, self.reader.tensors
        if not original.has_gate or original.has_post_expert_norm:
            raise UnsupportedProgramError(f"scaledmm does not run {type(original).__name__}, which is no gated MLP")
        count, hidden, inner = (original.down_proj.mT if original.is_transposed else original.down_proj).shape
        first = self.reader.stored(f"{self.name}.gate_up_proj")
        if first in tensors or f"{first}_blocks" in tensors:
            shapes, gate = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}, original._apply_gate
            parts = {part: self._stacked(f"{self.name}.{part}", count, *shape) for part, shape in shapes.items()}
        else:
            shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
            parts = {part: self._one_by_one(part, count, *shape) for part, shape in shapes.items()}
            gate = self._gate_of_halves()
        found = {f"{part}.{key}": tensor for part, (_, own) in parts.items() for key, tensor in own.items()}
        return Experts(count, {part: linear for part, (linear, _) in parts.items()}, gate), found

    def _gate_of_halves(self) -> Callable[[Tensor, Tensor], Tensor]:
        original = self.original
        if type(original)._apply_gate is _default_apply_gate:
            return lambda gate, up: original.act_fn(gate) * up
        if original.is_concatenated:
            return lambda gate, up: original._apply_gate(torch.cat([gate, up], 1))
        return lambda gate, up: original._apply_gate(torch.stack([gate, up], 2).flatten(1))

    def _one_by_one(self, part: str, count: int, n: int, k: int) -> _Grouped:
        reader, names = self.reader, [f"{self.name}.{index}.{part}" for index in range(count)]
        scheme = reader.scheme_of(names[0])
        if other := next((name for name in names if reader.scheme_of(name) != scheme), None):
            raise UnsupportedProgramError(
                f"{other} is quantised otherwise than {names[0]}; a layer's experts must agree"
            )
        if scheme is None:
            linear, found = self._ordinary(
                f"{self.name}.{part}", [reader.unquantised(f"{name}.weight", (n, k)) for name in names]
            )
        else:
            plain = replace(scheme, rule=None)  # which leaves the scales as they are stored
            each = [stored_linears.stored(reader.tensors, reader.stored(name), n, k, plain).tensors for name in names]
            linear, found = GroupedLinear(scheme.format.scale, scheme.rule), _stack_each(each)
        if self.original.has_bias:
            found["bias"] = _stack([reader.unquantised(f"{name}.bias", (n,)) for name in names]).to(reader.dtype)
        return linear, found

    def _stacked(self, name: str, count: int, n: int, k: int) -> _Grouped:
        reader = self.reader
        if reader.stored(name) in reader.tensors:
            transposed = self.original.is_transposed
            whole = reader.unquantised(name, (count, k, n) if transposed else (count, n, k))
            linear, found = self._ordinary(name, _unstack(whole.map(lambda w: w.mT) if transposed else whole))
        else:
            linear, found = self._packed(reader.stored(name), count, n, k)
        if self.original.has_bias:
            found["bias"] = reader.unquantised(f"{name}_bias", (count, n)).to(reader.dtype)
        return linear, found

    def _packed(self, stored: str, count: int, n: int, k: int) -> _Grouped:
        """gpt-oss's form: the bytes of each block of scales on an axis of their own."""
        quantisation, tensors = self.reader.quantisation, self.reader.tensors
        scheme: Scheme | None = quantisation.scheme_of(stored.rpartition(".")[0]) if quantisation else None
        if scheme is None or scheme.global_scale:
            raise UnsupportedProgramError(f"{stored} is stored in blocks, but the config does not say mxfp4 for it")
        format = scheme.format
        grid = count, *format.scale.grid(n, k)
        blocks = tensors.take(f"{stored}_{scheme.elements}", [U8], (*grid, k // grid[2] // format.element.per_byte))
        scales = tensors.take(f"{stored}_{scheme.scales}", [U8, format.scale.dtype], grid)
        return GroupedLinear(format.scale, scheme.rule), {
            "weight": blocks.map(lambda w: w.flatten(2).view(torch_dtype(format.element))),
            "scales": scales.map(lambda s: s.view(torch_dtype(format.scale.dtype))),
        }

    def _ordinary(self, name: str, weights: Sequence[Lazy]) -> _Grouped:
        reader, named = self.reader, {f"{name}.{index}": weight for index, weight in enumerate(weights)}
        conversion = reader.plan.conversion_of(name, reader.plan.usual)
        if other := next((each for each in named if reader.plan.conversion_of(each, conversion) != conversion), None):
            raise InputError(f"{other} is one expert, but a layer's experts share their recipe; name {name} instead")
        reader.ordinary.update({each: Layer(weight, conversion, is_routed=True) for each, weight in named.items()})
        if conversion is None:
            each = [linears.unquantised(weight, reader.dtype).tensors for weight in weights]
            return GroupedLinear(None, None), _stack_each(each)
        plain = conversion.weight_only
        found = _stack_each([linears.quantised(w, each, plain, reader.calibrated).tensors for each, w in named.items()])
        # An expert sees too few tokens for a calibrated range, so each token is brought into range by itself.
        if uncalibrated := conversion.takes_calibration:
            found["calibration"] = found["input_global_scale"] = Lazy.of(torch.ones(len(weights)))
        format = conversion.format
        return GroupedLinear(format.scale, conversion.rule, uncalibrated, format.named_element), found


def _stack_each(experts: Sequence[dict[str, Lazy]]) -> dict[str, Lazy]:
    stacks = {key: _stack([tensors[key] for tensors in experts]) for key in experts[0]}
    return {key: stack.map(torch.flatten) if key in _SCALARS else stack for key, stack in stacks.items()}


def _stack(parts: Sequence[Lazy]) -> Lazy:
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    shape = len(parts), *parts[0].shape

    def load() -> Tensor:
        stack = torch.empty(shape, dtype=dtype)
        for place, part in zip(stack.view(torch.uint8), parts, strict=True):  # PyTorch copies FP4 only as bytes
            place.copy_(part.load().to(dtype).contiguous().view(torch.uint8))
        return stack

    return Lazy(dtype, shape, load)


@functools.lru_cache(maxsize=1)  # its experts are asked for one after the other
def _loaded(stack: Lazy) -> Tensor:
    return stack.load()


def _unstack(stack: Lazy) -> list[Lazy]:
    def load(index: int) -> Tensor:
        return _loaded(stack)[index].contiguous()

    return [Lazy(stack.dtype, stack.shape[1:], functools.partial(load, index)) for index in range(stack.shape[0])]
