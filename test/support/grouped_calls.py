"""Seeded grouped matmul calls, each put together from one plain call a group, which is what it is checked against."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from support.calls import RECIPES, Call, assert_within_bound, draw
from support.experts import ends_of


def _bytes(tensor):
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _joined(join, tensors, axis=0):
    """PyTorch joins FP4 only as bytes."""
    return join([_bytes(tensor) for tensor in tensors], axis).view(tensors[0].dtype)


def _end_to_end(scales, rows):
    """As a matrix of `rows` rows, with NaN after the last group's."""
    flat = _bytes(_joined(torch.cat, [scale.flatten() for scale in scales]))
    return F.pad(flat, (0, -len(flat) % rows), value=255).view(scales[0].dtype).view(rows, -1)


@dataclass(frozen=True, eq=False)
class Grouped:
    """`cut` is M, N, K or "none". `tail` is a group that lies past the last offset."""

    cut: str
    groups: list[Call]
    tail: Call

    def tensors(self):
        """A, B as a layer keeps it, their scales, and the offsets."""
        everything, found = [*self.groups, self.tail], {}
        for side, axis in ("a", "M"), ("b", "N"):
            is_cut = self.cut in (axis, "K")
            elements = [getattr(call, side) for call in (everything if is_cut else self.groups)]
            found[side] = (
                _joined(torch.cat, elements, int(self.cut == "K")) if is_cut else _joined(torch.stack, elements)
            )
            calls = everything if self.cut == axis else self.groups
            scales = [getattr(call, f"scale_{side}")[0].flatten() for call in calls]
            if is_cut and self.tail.swizzle:
                found[f"{side}_scale"] = _end_to_end(scales, len(found[side]) + 128 * len(calls))
            else:
                found[f"{side}_scale"] = _joined(torch.cat if is_cut else torch.stack, scales)
            if len(self.tail.scale_a) > 1:
                found[f"{side}_global"] = torch.cat([getattr(call, f"scale_{side}")[1] for call in self.groups])
        return found if self.cut == "none" else found | {"offs": ends_of(self._sizes())}

    def _sizes(self):
        return [{"M": len(call.a), "N": len(call.b), "K": call.k}[self.cut] for call in self.groups]

    def run(self, function=F.scaled_grouped_mm, **given):
        given = given or self.tensors()
        a, b, offs = given["a"], given["b"].transpose(-2, -1), given.get("offs")
        if function is torch._scaled_grouped_mm:
            return function(a, b, given["a_scale"], given["b_scale"], offs, out_dtype=torch.bfloat16)
        recipe = [F.ScalingType(number) for number in RECIPES[self.tail.recipe].a]
        scales = [[given[name] for name in (f"{side}_scale", f"{side}_global") if name in given] for side in "ab"]
        swizzle = F.SwizzleType.SWIZZLE_32_4_4 if self.tail.swizzle else None
        return function(a, b, scales[0], recipe, scales[1], recipe, swizzle, swizzle, offs=offs)

    def assert_right(self, got):
        if self.cut in "MN":
            axis = "MN".index(self.cut)
            *got, rest = got.split([*self._sizes(), got.shape[axis] - sum(self._sizes())], axis)
            assert rest.numel() == len(self.tail.a) * len(self.tail.b) and not rest.any()
        for part, call in zip(got, self.groups, strict=True):
            assert_within_bound(part, call, edge_values=call.k == 0)


def draw_grouped(recipe, cut, sizes, tail=0, m=5, n=48, k=96):
    """Calls that differ only in `sizes` have the same stacked operand."""

    def one(size, seed):
        whole = {"m": m, "n": n, "k": k}
        fixed, own = (draw(recipe, **each, seed=seed) for each in (whole, whole | {cut.lower(): size}))
        kept = {"M": "b", "N": "a"}.get(cut)
        return replace(own, **{name: getattr(fixed, name) for name in (kept, f"scale_{kept}")}) if kept else own

    if cut == "none":
        calls = [draw(recipe, m, n, k, seed=seed) for seed in range(len(sizes) + 1)]
    else:
        calls = [one(size, seed) for seed, size in enumerate([*sizes, tail])]
    return Grouped(cut, calls[:-1], calls[-1])


class GroupedLayer(torch.nn.Module):
    """Takes the tensors of a call as a dict. With `constant`, B and its scales are buffers instead."""

    def __init__(self, call, constant=False, function=F.scaled_grouped_mm):
        super().__init__()
        self.call, self.function = [call], function
        for name, tensor in call.tensors().items():
            if constant and name.startswith("b"):
                self.register_buffer(name, tensor)

    def inputs(self, call):
        return {name: tensor for name, tensor in call.tensors().items() if not hasattr(self, name)}

    def forward(self, given):
        return self.call[0].run(self.function, **given, **dict(self.named_buffers()))

    def dynamic_shapes(self):
        """All that the size along the cut decides."""
        call, auto = self.call[0], torch.export.Dim.DYNAMIC
        block = {0: auto, 1: auto} if call.cut == "M" else {1: auto}
        scale = block if call.tail.swizzle else None if call.cut == "K" else {0: auto}
        sides = {"M": "a", "N": "b", "K": "ab"}.get(call.cut, "")
        shapes = {side: {int(call.cut == "K"): auto} for side in sides} | {f"{side}_scale": scale for side in sides}
        return {name: shapes.get(name) for name in self.inputs(call)}
