"""Reads a layer's experts, which a checkpoint stores one by one or stacked, into grouped linears."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from scaledmm.checkpoints.models.layers import stored_linears
from scaledmm.checkpoints.models.layers.routing import Experts, GroupedLinear
from scaledmm.checkpoints.models.names import HALVES, JOINED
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
_DOWN = "down_proj"


def read(reader: Reader, name: str, original: Any) -> tuple[Experts, dict[str, Lazy]]:
    """`original` is transformers' module, whose parameters are stacked, with the gate and up in one."""
    if original.has_post_expert_norm:
        raise UnsupportedProgramError(f"scaledmm does not run {type(original).__name__}, whose experts end in a norm")
    count, hidden, inner = (original.down_proj.mT if original.is_transposed else original.down_proj).shape
    stacks, has = StackReader(reader, count, original.is_transposed), reader.names.has
    is_stacked = has(f"{name}.{_DOWN}") or has(f"{name}.{_DOWN}_blocks")
    if not original.has_gate:
        shapes, gate = {"up_proj": (inner, hidden)}, original.act_fn
    elif is_stacked and not has(f"{name}.{JOINED}.0"):
        shapes, gate = {JOINED: (2 * inner, hidden)}, original._apply_gate
    else:
        shapes, gate = dict.fromkeys(HALVES, (inner, hidden)), _gate_of_halves(original)
    parts, found = dict[str, GroupedLinear](), dict[str, Lazy]()
    for part, (n, k) in (shapes | {_DOWN: (hidden, inner)}).items():
        own = f"{name}.{part}"
        if is_stacked:
            tensor = f"{name}.{JOINED}.{HALVES.index(part)}.weight" if original.has_gate and part in HALVES else own
            parts[part], tensors = stacks.stacked(own, tensor, n, k)
            bias = reader.unquantised(f"{own}_bias", (count, n)) if original.has_bias else None
        else:
            names = [f"{name}.{index}.{part}" for index in range(count)]
            parts[part], tensors = stacks.one_by_one(own, names, n, k)
            bias = _stack([reader.unquantised(f"{each}.bias", (n,)) for each in names]) if original.has_bias else None
        tensors |= {"bias": bias.to(reader.dtype)} if bias else {}
        found |= {f"{part}.{key}": tensor for key, tensor in tensors.items()}
    return Experts(count, parts, gate), found


def _gate_of_halves(original: Any) -> Callable[..., Tensor]:
    if type(original)._apply_gate is _default_apply_gate:
        return lambda gate, up: original.act_fn(gate) * up
    if original.is_concatenated:
        return lambda gate, up: original._apply_gate(torch.cat([gate, up], 1))
    return lambda gate, up: original._apply_gate(torch.stack([gate, up], 2).flatten(1))


@dataclass(frozen=True)
class StackReader:
    """Reads `count` linears of N outputs and K inputs into the grouped linear `name`."""

    reader: Reader
    count: int
    is_transposed: bool = False  # whether transformers holds a stack as [count, K, N]

    def one_by_one(self, name: str, names: Sequence[str], n: int, k: int) -> _Grouped:
        reader, scheme = self.reader, self.reader.scheme_of(names[0])
        if other := next((each for each in names if reader.scheme_of(each) != scheme), None):
            raise UnsupportedProgramError(
                f"{other} is quantised otherwise than {names[0]}; a layer's experts must agree"
            )
        if scheme is None:
            return self._ordinary(name, [reader.unquantised(f"{each}.weight", (n, k)) for each in names])
        return self._quantised([reader.stored(each) for each in names], n, k, scheme)

    def stacked(self, name: str, tensor: str, n: int, k: int) -> _Grouped:
        """From one tensor, which may also hold all their rows in one matrix."""
        reader, stored = self.reader, self.reader.stored(tensor)
        if f"{stored}_blocks" in reader.tensors:
            return self._packed(stored, n, k)
        if stored not in reader.tensors:
            reader.unquantised(tensor, (self.count, n, k))  # says what is missing
        weight = reader.tensors.outline(stored)
        transposed = self.is_transposed or (reader.names.may_be_transposed(tensor) and weight.shape[1:] != (n, k))
        if weight.dtype.itemsize == 1 and (scheme := self._scheme_of_stack(stored)):
            return self._quantised(self._unstacked(stored, scheme, transposed), n, k, scheme)
        shape = (self.count, k, n) if transposed else (self.count, n, k)
        whole = reader.unquantised(tensor, (self.count * n, k) if len(weight.shape) == 2 else shape)
        return self._ordinary(name, self._parts(whole, transposed, len(weight.shape) == 2))

    def _scheme_of_stack(self, stored: str) -> Scheme | None:
        quantisation, names = self.reader.quantisation, (stored.removesuffix(".weight"), stored.rpartition(".")[0])
        return next(filter(None, map(quantisation.scheme_of, names)), None) if quantisation else None

    def _unstacked(self, stored: str, scheme: Scheme, transposed: bool) -> list[str]:
        """Makes each linear's tensors, as if they were stored one by one, and gives the linears' names."""
        tensors, stem = self.reader.tensors, stored.removesuffix(".weight")
        is_flat = len(tensors.outline(stored).shape) == 2
        names = [f"{stem}[{index}]" for index in range(self.count)]
        for key in scheme.tensors:
            spellings = f"{stem}.{key}", f"{stem}_{key}", stem + key.removeprefix("weight")
            if found := next((each for each in spellings if each in tensors), None):
                tensors.skip_one(found)
                for name, part in zip(names, self._parts(tensors.outline(found), transposed, is_flat), strict=True):
                    tensors.derive(f"{name}.{key}", part)
        return names

    def _parts(self, stack: Lazy, transposed: bool, is_flat: bool) -> list[Lazy]:
        """A single number serves all."""
        if stack.shape in ((), (1,)) or stack.shape[0] % self.count:
            return [stack] * self.count
        if is_flat or stack.shape[0] != self.count:
            stack = stack.map(lambda rows: rows.unflatten(0, (self.count, -1)))
        return _unstack(stack.map(lambda each: each.mT) if transposed and len(stack.shape) == 3 else stack)

    def _quantised(self, stored: Sequence[str], n: int, k: int, scheme: Scheme) -> _Grouped:
        each = [stored_linears.plain(self.reader.tensors, name, n, k, scheme) for name in stored]
        return GroupedLinear(scheme.format.scale, scheme.rule), _stack_each(each)

    def _packed(self, stored: str, n: int, k: int) -> _Grouped:
        """gpt-oss's form: the bytes of each block of scales on an axis of their own."""
        scheme, tensors = self._scheme_of_stack(stored), self.reader.tensors
        if scheme is None or scheme.global_scale:
            raise UnsupportedProgramError(f"{stored} is stored in blocks, but the config does not say mxfp4 for it")
        format = scheme.format
        grid = self.count, *format.scale.grid(n, k)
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
        return _loaded(stack)[index].clone(memory_format=torch.contiguous_format)

    return [Lazy(stack.dtype, stack.shape[1:], functools.partial(load, index)) for index in range(stack.shape[0])]
