"""Speed changes no result: tuned kernels, portable ones and the reference agree on seeded calls of every recipe."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.calls import E4M3, E5M2, E8M0, FP8, RECIPES, Matmuls, assert_within_bound, draw, swizzled
from support.cpu_kernels import compile_for, kernels_of

import scaledmm
from scaledmm.importer.custom_ops.checkpoints import linear

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
ROWS = (1, 2, 3, 4, 5, 8, 9, 13, 32, 259)  # a lone row, short tiles, tall ones, and more than one band
SOME = ("mxfp4", "nvfp4_two_level", "rowwise", "1x128_128x128")
RECIPES_BY_ISA = {
    "avx512-bf16": tuple(RECIPES),
    "avx512-vnni": ("mxfp4", "mxfp8"),
    "avx512": ("nvfp4", "tensorwise"),
    "avx2": (*SOME, "mxfp8"),
    "avx2-zen": ("mxfp8", "rowwise", "1x128_1x128"),
    "sse2": ("mxfp4", "rowwise"),
    "avx-vnni": ("mxfp4", "nvfp4_two_level", "mxfp8"),
    "avx512-bf16-no-vbmi": ("nvfp4", "rowwise"),
}


def random_call(recipe, seed):
    """Ragged sizes, and any types, layout and bias that the recipe allows."""
    rng, row = np.random.default_rng([seed, list(RECIPES).index(recipe)]), RECIPES[recipe]

    def pick(options):
        return options[rng.integers(len(options))]

    types = {"a": pick(FP8), "b": pick(FP8)} if row.element == E4M3 else {}
    n, k = int(rng.integers(33, 150)), 2 * int(rng.integers(130, 350))
    options = {"swizzle": pick(row.swizzles), "bias": pick((None, F32, BF16, F16)), "result": pick((F32, F32, BF16))}
    return draw(recipe, 5, n, k + bool(types), **types, **options, values="special", seed=seed)


def assert_right(model, module, rows=ROWS):
    for m in rows:
        for values in ("special" if m > 2 else "spoiled", "finite" if m < 4 else "normal"):
            calls = [call.with_rows(m, values=values) for call in module.calls]
            for got, call in zip(model(*module.inputs(calls)), calls, strict=True):
                assert_within_bound(got, call, edge_values=values == "spoiled")


@functools.cache
def case(name):
    seed = list(RECIPES_BY_ISA).index(name)
    calls = [random_call(recipe, seed) for recipe in RECIPES_BY_ISA[name]]
    module = Matmuls(calls, constant=["" if (index + seed) % 3 == 0 else "b" for index in range(len(calls))])
    return module, module.export(dynamic_m=True)


@pytest.mark.parametrize("name", RECIPES_BY_ISA)
def test_tuned_kernels_equal_the_reference(name):
    module, program = case(name)
    assert_right(compile_for(name, program), module)


@pytest.mark.parametrize(
    ("name", "recipe", "m"),
    [
        ("avx512-bf16 emulated", "mxfp8", 7),
        ("avx512-vnni emulated", "mxfp4", 1),
        ("avx512 emulated", "nvfp4", 3),
        ("avx2 emulated", "nvfp4", 5),
        ("avx2-zen emulated", "mxfp8", 2),
        ("neon-dot emulated", "nvfp4", 1),
    ],
)
def test_the_twin_of_each_instruction_set_runs_on_any_host(name, recipe, m):
    call = random_call(recipe, m).with_rows(m, values="special" if m > 1 else "normal")
    module = Matmuls([call])
    assert_within_bound(compile_for(name, module.export())(*module.inputs())[0], call)


def test_portable_kernels_equal_the_reference_on_the_same_calls():
    module, program = case("avx2")
    assert_right(scaledmm.compile(program, kernels="portable", threads=1), module, rows=(1, 13))


def test_static_sizes_down_to_one_and_narrow_results():
    calls = [
        draw("rowwise", 1, 1, 1, result=F16),
        draw("mxfp4", 7, 3, 2, result=E4M3, bias=F32),
        draw("nvfp4", 1, 64, 512, result=E5M2),
        draw("1x128_1x128", 24, 32, 128, result=torch.float8_e4m3fnuz),
    ]
    module = Matmuls(calls, constant=["", "", "b", "ab"])
    for got, call in zip(scaledmm.compile(module.export())(*module.inputs()), calls, strict=True):
        assert_within_bound(got, call)


def test_threads_change_no_bit_and_no_rows_is_no_fault():
    module = Matmuls([draw("mxfp4", 300, 1100, 512, result=F32)])
    one = scaledmm.compile(module.export(dynamic_m=True), threads=1)
    several = scaledmm.load(one._executable.folder.path, threads=3)
    assert torch.equal(one(*module.inputs())[0], several(*module.inputs())[0])
    assert several(*module.inputs([module.calls[0].with_rows(0)]))[0].shape == (0, 1100)


def codes(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype).reshape(256, 1)


def one_row(call, row):
    return replace(call, a=call.a[row : row + 1].clone(), scale_a=[x[row : row + 1].clone() for x in call.scale_a])


@pytest.mark.parametrize("name", ["avx512-bf16", "avx2", "avx2-zen"])
def test_every_code_times_every_code(name):
    calls = [replace(draw("rowwise", 256, 256, 1, result=F32), a=codes(dtype), b=codes(dtype)) for dtype in FP8]
    module = Matmuls(calls, constant=["b", "b", "", "b"] if name == "avx2" else ["", "b", "b", "b"])
    model = compile_for(name, module.export(dynamic_m=True))
    lone = [replace(call, a=call.a[57:58], scale_a=[call.scale_a[0][:1]]) for call in calls]
    for batch in calls, lone:
        for got, call in zip(model(*module.inputs(batch)), batch, strict=True):
            assert_within_bound(got, call)


@pytest.mark.parametrize("name", ["avx512-bf16", "avx2", "avx2-zen"])
def test_every_scale_times_every_scale(name):
    """Among them E8M0's 0 with 254, whose product is 1, sums of zero under 2^254, and results that are subnormal."""

    def every_scale(recipe, dtype, k):
        call = draw(recipe, 256, 256, k, swizzle=0, result=F32, values="finite")
        call.a.view(torch.uint8)[253:255:2] = 0
        call.b.view(torch.uint8)[254] = 0
        return replace(call, scale_a=[swizzled(codes(dtype), 0)], scale_b=[swizzled(codes(dtype), 0)])

    calls = [every_scale("mxfp4", E8M0, 32), every_scale("mxfp8", E8M0, 32), every_scale("nvfp4", E4M3, 16)]
    module = Matmuls(calls)
    model = compile_for(name, module.export(dynamic_m=True))
    for row in None, 0, 100:  # the scale of row 0 is the smallest, which for NVFP4 is zero
        batch = calls if row is None else [one_row(call, row) for call in calls]
        for got, call in zip(model(*module.inputs(batch)), batch, strict=True):
            assert_within_bound(got, call, edge_values=row == 0)


class SharedWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        call = draw("mxfp8", 1, 5, 64, swizzle=0)
        call.scale_b[0].view(torch.uint8)[3, 1] = 255
        self.register_buffer("weight", call.b)
        self.register_buffer("scales", call.scale_b[0])

    def forward(self, x):
        rules = "compressed-tensors.mxfp8", None
        return [linear(x, self.weight, self.scales, None, None, 1, 32, rule) for rule in rules]


def test_a_nan_scale_reaches_each_kernel_that_shares_its_weight():
    """The first finds it among the factors of the packed weight, and the second among the scales."""
    x = torch.ones(1, 64)
    for got in compile_for("avx2", torch.export.export(SharedWeight(), (x,)))(x):
        assert got.isnan().tolist() == [[False, False, False, True, False]]


def test_float32_scales_act_as_their_product():
    scales = torch.tensor([0, 1e-44, 1e-39, 1e-30, 1e-21, -1e-20, 1, 1e19, 1e21, 3e38, torch.inf, torch.nan])
    row, block = (draw(recipe, 12, 12, 1, result=F32, values="finite") for recipe in ("rowwise", "1x128_1x128"))
    calls = [
        replace(row, scale_a=[scales[:, None]], scale_b=[scales[None].clone()]),
        replace(block, scale_a=[scales[:, None].clone()], scale_b=[scales[:, None].clone()]),
    ]
    module = Matmuls(calls)
    for got, call in zip(scaledmm.compile(module.export())(*module.inputs()), calls, strict=True):
        assert_within_bound(got, call)


def test_a_long_sum_of_equal_terms_stays_within_the_bound():
    call = draw("rowwise", 2, 4, 65536, result=F32)
    pattern = torch.tensor([448.0, 0.1171875] + [1.875] * 62).repeat(1024)
    call = replace(call, a=pattern.repeat(2, 1).to(E4M3), b=pattern.repeat(4, 1).to(E4M3))
    module = Matmuls([call])
    model = scaledmm.compile(module.export())
    assert not kernels_of(model)[0].startswith("portable")
    assert_within_bound(model(*module.inputs())[0], call)
