"""The verifier against the installed PyTorch: its C++ meta function, its enums and its schemas."""

import collections
import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.specs import RECORDED, judged, rules_of, tensor
from torch_mlir.extras.fx_importer import TORCH_DTYPE_TO_INT

from scaledmm.formats import dtypes, recipes
from scaledmm.importer.dialect import call_sites

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FP4, E8M0, E4M3 = "float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fn"
DTYPES = [*FP8, FP4, E8M0, "float32", "bfloat16", "float16", "uint8", "int32"]
PAIRS = [([0], [0]), ([1], [1]), ([3], [3]), ([2], [2]), ([2, 0], [2, 0]), ([4], [4]), ([4], [5]), ([5], [4])]
IS_2_14 = torch.__version__ < "2.15"
CHANGED_BY_2_16 = {"contraction_dim_0_0", "contraction_dim_1_1", "newer_mxfp8_swizzle_mn_k4"}
SIZES = [1, 3, 16, 31, 32, 48, 64, 127, 128, 129, 200, 256, 384, 528, 640]


def cpp_meta_accepts(spec):
    def meta(given):
        return given and torch.empty(given["shape"], dtype=getattr(torch, given["dtype"]), device="meta")

    sides = [([*map(meta, spec[f"scale_{s}"])], spec[f"recipe_{s}"], spec[f"swizzle_{s}"]) for s in "ab"]
    dtype = spec["out_dtype"] and getattr(torch, spec["out_dtype"])
    out = meta(tensor(spec["out_dtype"] or spec["a"]["dtype"], 0))
    arguments = meta(spec["a"]), meta(spec["b"]), *sides[0], *sides[1], meta(spec["bias"]), dtype
    try:
        torch.ops.aten._scaled_mm_v2.out(*arguments, spec["contraction_dim"], out=out)
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def scales(recipe, side, rows, k):
    def up(size, step):
        return math.ceil(size / step) * step

    first = {
        0: tensor("float32"),
        1: tensor("float32", *([rows, 1] if side == "a" else [1, rows])),
        2: tensor(E4M3, up(rows, 128) * up(math.ceil(k / 16), 4)),
        3: tensor(E8M0, up(rows, 128) * up(math.ceil(k / 32), 4)),
        4: tensor("float32", rows, math.ceil(k / 128)),
        5: tensor("float32", up(math.ceil(k / 128), 4), math.ceil(rows / 128)),
    }[recipe[0]]
    return [first, tensor("float32", 1)][: len(recipe)]


def draw_valid(rng):
    pair = dict(zip("ab", rng.choice(PAIRS), strict=True))
    is_block = pair["a"][0] in (2, 3)
    is_fp4 = pair["a"][0] == 2 or (is_block and rng.random() < 0.5)
    m, n, stored = (rng.choice(SIZES) for _ in range(3))
    spec = {
        "a": tensor(FP4 if is_fp4 else rng.choice(FP8), m, stored),
        "b": tensor(FP4 if is_fp4 else rng.choice(FP8), stored, n),
        "bias": rng.choice([None, tensor("bfloat16", n), tensor("float32", 1, n)]),
        "out_dtype": rng.choice(["float32", "bfloat16", "float16", *FP8, *([] if is_fp4 else [None])]),
        "contraction_dim": rng.choice([[], [1, 0], [-1, -2]]),
    }
    for side, rows in ("a", m), ("b", n):
        spec[f"recipe_{side}"] = list(pair[side])
        spec[f"scale_{side}"] = scales(pair[side], side, rows, stored * (2 if is_fp4 else 1))
        spec[f"swizzle_{side}"] = [1, 0][: len(pair[side])] if is_block else rng.choice([[], [0]])
    return spec


def mutate(rng, valid):
    """Changes one thing: a dtype, a size, a rank, an entry of a list or its length."""
    spec = copy.deepcopy(valid)
    key = rng.choice(list(spec))
    value = spec[key]
    if key == "out_dtype":
        spec[key] = rng.choice(DTYPES)
    elif key == "bias" and value is None:
        spec[key] = tensor(rng.choice(DTYPES), rng.choice(SIZES))
    elif key in ("a", "b", "bias"):
        mutate_tensor(rng, value)
    elif key.startswith("scale") and rng.random() < 0.8:
        mutate_tensor(rng, rng.choice(value))
    elif key.startswith("scale"):
        mutate_list(rng, value, tensor("float32"), replace=False)
    else:
        mutate_list(rng, value, rng.randint(-3, 2) if key == "contraction_dim" else rng.randint(0, 6))
    return spec


def mutate_tensor(rng, given):
    shape, change = given["shape"], rng.choice(["dtype", "size", "size", "transpose", "rank", "flatten"])
    if change == "dtype":
        given["dtype"] = rng.choice(DTYPES)
    elif change == "size" and shape:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([shape[axis] * 2, shape[axis] // 2, shape[axis] + 1, shape[axis] - 1])
    elif change == "transpose":
        shape.reverse()
    elif change == "flatten":
        given["shape"] = [math.prod(shape)]
    else:
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 2]))


def mutate_list(rng, items, new, replace=True):
    change = rng.choice(["append", "drop", "replace", "replace"] if replace else ["append", "drop"])
    if change == "append" or not items:
        items.append(new)
    elif change == "drop":
        items.pop()
    else:
        items[rng.randrange(len(items))] = new


def documented_disagreement(spec, call):
    """The row of the table in docs/recipes.md under which the C++ meta and the verifier may differ."""
    if call.verdict != "invalid":
        if "U3" in rules_of(call) and not IS_2_14:
            return "another contraction_dim"
        if 3 in (*spec["swizzle_a"], *spec["swizzle_b"]) and spec["recipe_a"] != [3] and not IS_2_14:
            return "swizzle 3 outside MX"
        if spec["recipe_a"][0] in (2, 3) and spec["swizzle_a"][:1] != [1]:
            return "MX or NV in another layout than SWIZZLE_32_4_4"
    elif rules_of(call) <= {"R4", "R7", "R9"} and spec["recipe_a"] in ([4], [5]):
        return "scales of 128-blocks are unchecked"
    elif rules_of(call) == {"R2"} and E8M0 in (spec["a"]["dtype"], spec["b"]["dtype"]):
        return "an E8M0 operand"
    elif rules_of(call) == {"R9"} and spec["recipe_a"] == [1]:
        counts = [math.prod(spec[f"scale_{side}"][0]["shape"]) for side in "ab"]
        if counts == [call.m, call.n]:
            return "a RowWise scale of the right count in another shape"
    return None


def undocumented_disagreements(specs, calls):
    return [
        (spec, call.verdict, call.reason)
        for spec, call in zip(specs, calls, strict=True)
        if cpp_meta_accepts(spec) == (call.verdict == "invalid") and not documented_disagreement(spec, call)
    ]


def test_drawn_calls_are_valid_for_both():
    rng = random.Random(0)
    specs = [draw_valid(rng) for _ in range(400)]
    assert [(spec, call) for spec, call in zip(specs, judged(specs), strict=True) if call.verdict != "valid"] == []
    assert [spec for spec in specs if not cpp_meta_accepts(spec)] == []


def test_single_mutations_get_the_cpp_metas_verdict():
    rng = random.Random(1)
    specs = [mutate(rng, draw_valid(rng)) for _ in range(3000)]
    calls = judged(specs)
    assert undocumented_disagreements(specs, calls) == []
    met = collections.Counter(rule for call in calls for rule in rules_of(call))
    assert all(met[f"R{number}"] >= 20 for number in range(1, 11)), met


def test_a_128_block_scale_of_any_other_shape_or_dtype_is_invalid():
    rng, specs = random.Random(2), []
    while len(specs) < 300:
        spec = draw_valid(rng)
        scale = spec[rng.choice(["scale_a", "scale_b"])][0]
        original = copy.deepcopy(scale)
        mutate_tensor(rng, scale)
        if spec["recipe_a"] in ([4], [5]) and scale != original:
            specs.append(spec)
    assert {(call.verdict, *rules_of(call)) for call in judged(specs)} == {("invalid", "R7"), ("invalid", "R9")}


def test_the_cpp_meta_still_gives_the_recorded_verdicts():
    found = {spec["name"]: "accept" if cpp_meta_accepts(spec) else "reject" for spec in RECORDED}
    changed = {spec["name"] for spec in RECORDED if found[spec["name"]] != spec["torch_2_14_cpp_meta"]}
    assert changed <= (set() if IS_2_14 else CHANGED_BY_2_16)
    assert undocumented_disagreements(RECORDED, judged(RECORDED)) == []


def members(enum):
    return {member.value: name for name, member in enum.__members__.items()}


def test_torch_has_no_recipe_that_we_lack():
    assert members(F.ScalingType) == {number: scaling.name for number, scaling in recipes.SCALINGS.items()}


def test_torch_has_no_swizzle_that_we_lack():
    assert members(F.SwizzleType).items() <= recipes.SWIZZLES.items()


@pytest.mark.parametrize("name", ["_scaled_mm", "_scaled_mm_v2"])
def test_torch_has_no_argument_or_overload_that_we_lack(name):
    op = getattr(torch.ops.aten, name)
    assert (
        tuple(argument.name for argument in op.default._schema.arguments) == call_sites.ARGUMENTS[f"torch.aten.{name}"]
    )
    assert set(op.overloads()) == {"default", "out"}


def test_scalar_types_have_the_importers_numbers():
    numbers = {str(dtype).removeprefix("torch."): number for dtype, number in TORCH_DTYPE_TO_INT.items()}
    assert {dtype.name: number for dtype, number in dtypes.SCALAR_TYPES.items()}.items() <= numbers.items()
