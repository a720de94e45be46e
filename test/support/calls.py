"""Seeded scaled matmul calls of any recipe, a module that makes them, and the check of a result.

calls = [draw("mxfp4", 5, 48, 96, bias=torch.bfloat16), draw("rowwise", 3, 16, 40, result=torch.float32)]
module = Matmuls(calls)
model = scaledmm.compile(module.export(dynamic_m=True))
taller = [call.with_rows(130) for call in calls]
for got, call in zip(model(*module.inputs(taller)), taller, strict=True):
    assert_within_bound(got, call)
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from support.expectations import assert_finite_and_distinct

from scaledmm.reference import floats
from scaledmm.reference.contract import read_v2

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


@dataclass(frozen=True)
class Recipe:
    a: tuple[int, ...]
    b: tuple[int, ...]
    element: torch.dtype = E4M3
    swizzles: tuple[int, ...] = (0,)  # the first is the default


RECIPES = {
    "tensorwise": Recipe((0,), (0,)),
    "rowwise": Recipe((1,), (1,)),
    "1x128_1x128": Recipe((4,), (4,)),
    "1x128_128x128": Recipe((4,), (5,)),
    "128x128_1x128": Recipe((5,), (4,)),
    "mxfp8": Recipe((3,), (3,), E4M3, (1, 0, 2, 3)),
    "mxfp4": Recipe((3,), (3,), FP4, (1, 0, 2, 3)),
    "nvfp4": Recipe((2,), (2,), FP4, (1, 0)),
    "nvfp4_two_level": Recipe((2, 0), (2, 0), FP4, (1, 0)),
}

# For each swizzle: the multiples that rows and columns are padded to, and the offset of (r, c) among R x C entries.
_LAYOUTS = {
    1: (128, 4, lambda r, c, R, C: (r // 128 * (C // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4),
    2: (32, 8, lambda r, c, R, C: (r // 32 * C // 8 + c // 8) * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2),  # noqa: E501
    3: (4, 4, lambda r, c, R, C: c // 4 * R * 4 + r * 4 + c % 4),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Call:
    """The tensors of one call. `dataclasses.replace` plants others."""

    recipe: str
    a: torch.Tensor  # [M, stored K]
    b: torch.Tensor  # [N, stored K], as a layer keeps it; the op gets `b.t()`
    scale_a: list[torch.Tensor]
    scale_b: list[torch.Tensor]
    swizzle: int = 0
    bias: torch.Tensor | None = None
    result: torch.dtype = torch.bfloat16
    fast_accum: bool = False

    @property
    def k(self):
        return self.a.shape[1] * (2 if self.a.dtype == FP4 else 1)

    def __repr__(self):
        types = f"{self.a.dtype} x {self.b.dtype} -> {self.result}, bias {getattr(self.bias, 'dtype', None)}"
        return f"<{self.recipe} M={len(self.a)} N={len(self.b)} K={self.k}, swizzle {self.swizzle}, {types}>"

    def with_rows(self, m, seed=1, values="normal"):
        """The same B and bias, with a new A of `m` rows."""
        rng = np.random.default_rng([seed, m])
        a = _elements(rng, m, self.k, self.a.dtype, values)
        return replace(self, a=a, scale_a=_scales(rng, RECIPES[self.recipe].a, m, self.k, self.swizzle, values))

    def aten_arguments(self):
        """The arguments of `aten._scaled_mm_v2`."""
        recipe = RECIPES[self.recipe]
        swizzles = [self.swizzle, 0][: len(recipe.a)]
        sides = (self.scale_a, list(recipe.a), swizzles, self.scale_b, list(recipe.b), swizzles)
        return self.a, self.b.t(), *sides, self.bias, self.result, [], self.fast_accum

    def functional_arguments(self):
        """The arguments of `F.scaled_mm` and `scaledmm.reference.scaled_mm`."""
        a, b, scale_a, recipe_a, swizzles, scale_b, recipe_b, _, *rest = self.aten_arguments()
        recipe_a, recipe_b = ([_SCALING_TYPES[number] for number in recipe] for recipe in (recipe_a, recipe_b))
        swizzles = [_SWIZZLE_TYPES[number] for number in swizzles]
        return a, b, scale_a, recipe_a, scale_b, recipe_b, swizzles, swizzles, *rest

    def legacy_arguments(self):
        """The arguments of `torch._scaled_mm`, which has one level of scales and takes swizzle 1 for granted."""
        (scale_a,), (scale_b,), recipe = self.scale_a, self.scale_b, RECIPES[self.recipe]
        blocks = math.ceil(self.k / 128)
        scale_a = scale_a[:blocks].t() if recipe.a == (5,) else scale_a
        scale_b = scale_b[:blocks] if recipe.b == (5,) else scale_b.t() if recipe.b == (4,) else scale_b
        return self.a, self.b.t(), scale_a, scale_b, self.bias, None, self.result, self.fast_accum

    def run(self, form="functional"):
        """Makes the call in PyTorch, as `F.scaled_mm` ("functional"), the v2 op ("aten") or the v1 op ("legacy")."""
        if form == "legacy":
            return torch._scaled_mm(*self.legacy_arguments())
        if form == "aten":
            return torch.ops.aten._scaled_mm_v2(*self.aten_arguments())
        return F.scaled_mm(*self.functional_arguments())

    def product(self):
        """Has `.result()`, the reference's result, and `.exact()` with `.value`, `.bound` and `.errors(got)`."""
        return read_v2(*self.aten_arguments())


_SCALING_TYPES = [F.ScalingType(number) for number in range(6)]
_SWIZZLE_TYPES = [F.SwizzleType(number) for number in range(4)]


def draw(
    recipe, m, n, k, *, a=None, b=None, swizzle=None, bias=None, result=torch.bfloat16, values="normal", seed=0
):  # fmt: skip
    """A call of one of RECIPES, whose scales all differ and whose padding is NaN. K counts values, not bytes.

    `a`, `b`, `bias` and `result` are dtypes. `values` is "normal" (results of a size that every type holds),
    "finite" (any finite code), "special" (normal, with NaNs and infinities among the elements and scales of a few
    rows, if there are three or more), "spoiled" (with those in every row) or "zero" (quick, if only shapes matter).
    """
    row, rng = RECIPES[recipe], np.random.default_rng([seed, m, n, k])
    swizzle = row.swizzles[0] if swizzle is None else swizzle
    a, b = _elements(rng, m, k, a or row.element, values), _elements(rng, n, k, b or a or row.element, values)
    scale_a, scale_b = _scales(rng, row.a, m, k, swizzle, values), _scales(rng, row.b, n, k, swizzle, values)
    if recipe == "rowwise":
        scale_b = [scale_b[0].reshape(1, n)]
    bias = None if bias is None else torch.from_numpy(rng.normal(0, 4, n)).to(bias)
    return Call(recipe, a, b, scale_a, scale_b, swizzle, bias, result)


def swizzled(scales, swizzle):
    """A [rows, columns] matrix of one-byte scales in that layout, padded with NaN."""
    if swizzle == 0:
        return scales
    row_multiple, column_multiple, offset = _LAYOUTS[swizzle]
    rows, columns = scales.shape
    padded = rows + -rows % row_multiple, columns + -columns % column_multiple
    stored = torch.full((math.prod(padded),), 0xFF, dtype=torch.uint8)
    stored[offset(torch.arange(rows)[:, None], torch.arange(columns), *padded)] = scales.view(torch.uint8)
    return stored.view(scales.dtype)


def _elements(rng, rows, k, dtype, values):
    if values == "zero":
        return torch.zeros(rows, k // (2 if dtype == FP4 else 1), dtype=torch.uint8).view(dtype)
    if dtype == FP4:
        assert k % 2 == 0, "two FP4 values share a byte"
        return torch.tensor(rng.integers(0, 256, (rows, k // 2)), dtype=torch.uint8).view(FP4)
    if values == "finite":
        return _codes(rng, dtype, (rows, k), finite=True)
    drawn = torch.tensor(rng.normal(size=(rows, k)) * 2.0 ** rng.integers(-3, 3, (rows, k))).to(dtype)
    return _spoiled(rng, drawn, values)


def _codes(rng, dtype, shape, finite):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes.view(dtype).float().isfinite() == finite]
    return codes[torch.tensor(rng.integers(0, len(codes), shape))].view(dtype)


def _spoiled(rng, tensor, values):
    """Some rows get a code that is no finite number. Of a few rows, elements and scales spoil the same one."""
    rows, columns = tensor.shape
    if values in ("special", "spoiled") and tensor.numel() and tensor.element_size() == 1:
        few = np.arange(rows)[2:][-1:]
        chosen = np.arange(rows) if values == "spoiled" else rng.choice(rows, rows // 16, False) if rows >= 16 else few
        codes = _codes(rng, tensor.dtype, len(chosen), finite=False)
        tensor.view(torch.uint8)[chosen, rng.integers(0, columns, len(chosen))] = codes.view(torch.uint8)
    return tensor


def _scales(rng, recipe, rows, k, swizzle, values):
    def drawn(*shape):
        return torch.tensor(2.0 ** rng.uniform(-2, 2, shape) / max(k, 1) ** 0.25, dtype=torch.float32)

    def one_byte(block, dtype):
        scales = drawn(rows, math.ceil(k / block)).to(dtype)
        return swizzled(_spoiled(rng, scales, values), swizzle)

    blocks = math.ceil(k / 128)
    first = {
        0: lambda: drawn(1),
        1: lambda: drawn(rows, 1),
        2: lambda: one_byte(16, E4M3),
        3: lambda: one_byte(32, E8M0),
        4: lambda: drawn(rows, blocks),
        5: lambda: F.pad(drawn(blocks, math.ceil(rows / 128)), (0, 0, 0, -blocks % 4), value=math.nan),
    }[recipe[0]]()
    return [first, *(torch.tensor([rng.uniform(0.3, 0.9)], dtype=torch.float32) for _ in recipe[1:])]


class Matmuls(torch.nn.Module):
    """Makes each call in a layer of its own, and returns the tuple of their results.

    `constant` names the operands that are buffers, with their scales: "b", "a", "ab" or "". The bias goes with B.
    The other tensors are the module's inputs. `constant` and `form` (see `Call.run`) may be lists, one for each call.
    """

    def __init__(self, calls, constant="b", form="functional"):
        super().__init__()
        self.calls = list(calls)
        constants, forms = ([x] * len(self.calls) if isinstance(x, str) else x for x in (constant, form))
        self.layers = torch.nn.ModuleList(_Layer(*each) for each in zip(self.calls, constants, forms, strict=True))

    def forward(self, *inputs):
        results, start = [], 0
        for layer in self.layers:
            results.append(layer(*inputs[start : start + len(layer.input_names)]))
            start += len(layer.input_names)
        return tuple(results)

    def inputs(self, calls=None):
        """The arguments that make the module's own calls, or others that share its constants."""
        pairs = zip(self.layers, calls or self.calls, strict=True)
        return tuple(_tensors(call)[name] for layer, call in pairs for name in layer.input_names)

    def export(self, dynamic_m=False):
        if not dynamic_m:
            return torch.export.export(self, self.inputs())
        # Enough rows that no size is 1, which export would fix, and that only M's own axes equal M.
        calls = [call if "a" in layer.constant else call.with_rows(261) for call, layer in self._pairs()]
        shapes = torch.export.ShapesCollection()
        for index, (call, layer) in enumerate(zip(calls, self.layers, strict=True)):
            if "a" not in layer.constant:
                _mark_dynamic(shapes, call, index)
        return torch.export.export(self, self.inputs(calls), dynamic_shapes=shapes)

    def _pairs(self):
        return zip(self.calls, self.layers, strict=True)


def _mark_dynamic(shapes, call, index):
    rows, scale = torch.export.Dim(f"rows_{index}"), call.scale_a[0]
    shapes[call.a] = {0: rows}
    if RECIPES[call.recipe].a == (5,):
        shapes[scale] = {1: torch.export.Dim(f"row_blocks_{index}")}
    elif call.recipe != "tensorwise":
        shapes[scale] = {0: torch.export.Dim(f"scales_{index}") if call.swizzle else rows}


def _tensors(call):
    named = {"a": call.a, **{f"a_scale_{level}": scale for level, scale in enumerate(call.scale_a)}}
    named |= {"b": call.b, **{f"b_scale_{level}": scale for level, scale in enumerate(call.scale_b)}}
    return named if call.bias is None else named | {"bias": call.bias}


class _Layer(torch.nn.Module):
    def __init__(self, call, constant, form):
        super().__init__()
        self.constant, self.form, self.levels = constant, form, len(call.scale_a)
        self.recipe, self.settings = call.recipe, (call.swizzle, call.result, call.fast_accum)
        self.input_names = [name for name in _tensors(call) if name[0] not in constant]
        for name, tensor in _tensors(call).items():
            if name not in self.input_names:
                self.register_buffer(name, tensor)

    def forward(self, *inputs):
        given = dict(zip(self.input_names, inputs, strict=True))

        def get(name):
            return given[name] if name in given else getattr(self, name, None)

        scales = [[get(f"{side}_scale_{level}") for level in range(self.levels)] for side in "ab"]
        swizzle, result, fast_accum = self.settings
        return Call(self.recipe, get("a"), get("b"), *scales, swizzle, get("bias"), result, fast_accum).run(self.form)


def assert_within_bound(got, call, edge_values=False):
    """Holds a result to the documented bound around the call's exact value. A NumPy array may hold its bits.

    `edge_values` says that the call is meant to give mostly NaNs, infinities or equal values.
    """
    if isinstance(got, np.ndarray):
        assert got.itemsize == call.result.itemsize, f"{call}: the result is {got.dtype}"
        got = torch.tensor(got.view(f"i{got.itemsize}")).view(call.result)
    assert (got.dtype, got.shape) == (call.result, (len(call.a), len(call.b))), f"{call}: got {got.dtype} {got.shape}"
    assert_near_exact(got, call.product().exact(), call, edge_values)


def assert_near_exact(got, exact, what="the result", edge_values=False):
    """The same for any op whose reference gives an `Exact`."""
    if not edge_values:
        assert_finite_and_distinct(floats.round_once(exact.value, exact.dtype), what)
    errors = exact.errors(got)
    if (errors > 1).any():
        at = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
        raise AssertionError(
            f"{what}: {int((errors > 1).sum())} of {errors.numel()} elements are outside the bound; at {at}, "
            f"got {got[at].item()} for {exact.value[at].item()}, which is {errors[at]:.3g} times the bound"
        )
