"""AMD code objects run through IREE's HIP driver, on a stub and an interpreter, against the reference."""

import functools
from dataclasses import replace

import pytest
import torch
from support import torchao_models
from support.architectures import tokens
from support.calls import E5M2, RECIPES, Matmuls, draw
from support.checkpoints import eager_logits, error, random_model
from support.gpu import launches, mutants, simulation
from support.gpu.builds import assert_all_within_bound, build, exported

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options
from scaledmm.gpu_check.cases import E4M3FNUZ, F32, every_recipe
from scaledmm.kernels.gpu.triton.compiler import compile_kernel
from scaledmm.targets.gpu import GPUS

# The instruction for: FP8 with float scales, the same in fnuz, MXFP8, MXFP4, and NVFP4.
EXPECTED = {
    "rocm:gfx90a": ["mfma bf16"] * 5,
    "rocm:gfx942": ["mfma fp8", "mfma fp8", *["mfma bf16"] * 3],
    "rocm:gfx950": ["mfma fp8", "mfma bf16", "mfma block-scaled", "mfma block-scaled", "mfma bf16"],
    "rocm:gfx1100": ["wmma bf16"] * 5,
    "rocm:gfx1200": ["wmma fp8", *["wmma bf16"] * 4],
    "rocm:gfx1201": ["wmma fp8", *["wmma bf16"] * 4],
}
TARGETS = [gpu.target.name for gpu in GPUS if gpu.backend == "rocm"]


def assert_runs_right(made, module, target, rows=()):
    """With the module's own calls, or with each of these numbers of rows."""
    sets = [[call.with_rows(m) for call in module.calls] for m in rows] or [module.calls]
    run = simulation.run(made.folder, [module.inputs(calls) for calls in sets], target)
    for results, calls in zip(run.results, sets, strict=True):
        assert_all_within_bound(results, calls)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.always("gfx942", "gfx950", "gfx1201")
def test_every_recipe(target, tmp_path):
    fp8, fnuz, mxfp8, mxfp4, nvfp4 = EXPECTED[target]
    module, expected = every_recipe(), [fp8, fp8, fnuz, fp8, fp8, fp8, mxfp8, mxfp4, nvfp4, nvfp4]
    if target == "rocm:gfx942":  # E5M2 has no fnuz twin, and few rows are not worth recoding a B that is passed in
        expected[0] = expected[3] = "mfma bf16"
    made = build(tmp_path, exported(module), target)
    assert [label.partition(" (")[0].removesuffix(" by Triton") for label in made.labels()] == expected
    assert made.matrix_instructions() == sorted(expected)
    assert made.spilled_bytes() == 0
    (results,), ran = launches.record(made.folder, [module.inputs()], target)
    assert_all_within_bound(results, module.calls)
    mutants.assert_each_kind_is_needed(next(each for each in ran if each.name.startswith("many_rows")))


@functools.cache
def small_calls(*recipes, element=None):
    return Matmuls([draw(recipe, 4, 24, 256, a=element, swizzle=0, result=F32) for recipe in recipes])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.always("gfx942", "gfx950", "gfx1201")
def test_every_recipe_on_the_portable_kernels(target, tmp_path):
    """One portable kernel serves few rows and many."""
    module = small_calls(*RECIPES)
    made = build(tmp_path, exported(module, dynamic_m=True), target, "portable")
    assert all("portable" in label for label in made.labels())
    assert_runs_right(made, module, target, rows=(3, 66))


@pytest.mark.parametrize(
    ("target", "module", "instructions"),
    [
        ("rocm:gfx90a", small_calls("nvfp4"), ["mfma bf16"]),
        ("rocm:gfx942", small_calls("rowwise", "1x128_128x128", element=E4M3FNUZ), ["mfma fp8"] * 2),
        ("rocm:gfx950", small_calls("mxfp8", "mxfp4", "rowwise"), ["mfma block-scaled"] * 2 + ["mfma fp8"]),
        ("rocm:gfx1100", small_calls("mxfp4"), ["wmma bf16"]),
        ("rocm:gfx1200", small_calls("tensorwise"), ["wmma fp8"]),
        ("rocm:gfx1201", small_calls("mxfp8"), ["wmma bf16"]),
    ],
    ids=TARGETS,
)
@pytest.mark.always("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200")
def test_a_dynamic_m_stays_on_the_matrix_units(target, module, instructions, tmp_path):
    made = build(tmp_path, exported(module, dynamic_m=True), target)
    assert made.matrix_instructions() == sorted(instructions * 2)
    assert made.spilled_bytes() == 0
    assert_runs_right(made, module, target, rows=(1, 17, 64, 65, 131))


@pytest.mark.parametrize(
    ("recipe", "target", "instruction"),
    [
        ("nvfp4", "rocm:gfx90a", "mfma bf16"),
        ("mxfp4", "rocm:gfx942", "mfma bf16"),
        ("mxfp8", "rocm:gfx950", "mfma block-scaled"),
        ("mxfp8", "rocm:gfx1100", "wmma bf16"),
        ("fp8_per_tensor", "rocm:gfx1200", "wmma fp8"),
        ("fp8_per_row", "rocm:gfx1201", "wmma fp8"),
    ],
)
@pytest.mark.always("gfx90a", "gfx942", "gfx950", "gfx1201")
def test_a_model_that_torchao_quantised(recipe, target, instruction, tmp_path):
    made = build(tmp_path, torchao_models.exported_mlp(recipe, rows=4, width=128), target)
    assert made.matrix_instructions() == [instruction] * 2
    x = torchao_models.activations(4, 128)
    with scaledmm.emulate():
        expected = torchao_models.quantised_mlp(recipe, 128)(x)
    got = torch.tensor(simulation.run(made.folder, [(x,)], target).results[0].view("i2")).view(torch.bfloat16)
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=2**-14)


@pytest.mark.exhaustive
def test_a_language_model_on_gfx950(tmp_path):
    """Its quantisers, norms, rotation, cache and attention, for a prompt and for one more token."""
    random_model("llama", num_hidden_layers=1, max_position_embeddings=40).save_pretrained(tmp_path)
    options, ids = Options(targets.resolve("rocm:gfx950")), tokens(4, 5)
    checkpoints.compile_to(tmp_path, tmp_path / "compiled", options, quantize="mxfp8", dtype=F32)
    script = "llm = scaledmm.load(value[0]); result = llm(value[1]), llm.generate(value[1][:1], max_new_tokens=2)"
    logits, generated = simulation.Machine("rocm:gfx950").python(script, (tmp_path / "compiled", ids.numpy()))
    # An activation on a rounding boundary may fall either way, and changes its whole row.
    assert sum(error(*pair) < 1e-5 for pair in zip(logits, eager_logits(tmp_path, ids, "mxfp8"), strict=True)) >= 3
    wanted = eager_logits(tmp_path, torch.tensor(generated[:, :-1]), "mxfp8").argmax(-1)
    assert generated[0, -2:].tolist() == wanted[0, -2:].tolist()


def test_a_16_by_16_call_with_0d_scales_on_gfx1200(tmp_path):
    call = draw("tensorwise", 16, 16, 16)
    module = Matmuls([replace(call, scale_a=[torch.tensor(0.75)], scale_b=[torch.tensor(1.25)])], "")
    made = build(tmp_path, module.export(), "rocm:gfx1200")
    assert made.matrix_instructions() == ["wmma fp8"]
    assert_runs_right(made, module, "rocm:gfx1200")


def test_unswizzled_mx_scales_on_gfx950(tmp_path):
    """At 128 cubed, both layouts of the scales have the same shape."""
    calls = [draw("mxfp4", 128, 128, 128, swizzle=0), draw("mxfp8", 130, 40, 640, a=E5M2, swizzle=0, values="special")]
    module = Matmuls(calls, "")
    made = build(tmp_path, module.export(), "rocm:gfx950")
    assert made.labels() == ["mfma block-scaled by Triton"] * 2
    assert made.matrix_instructions() == ["mfma block-scaled"] * 2
    assert_runs_right(made, module, "rocm:gfx950")


def test_a_kernel_from_tritons_cache_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    modules = []
    for folder in (tmp_path / "cold", tmp_path / "warm"):
        compile_kernel.cache_clear()
        made = build(folder, exported(small_calls("mxfp8")), "rocm:gfx950")
        modules.append((made.folder / "module.vmfb").read_bytes())
    assert modules[0] == modules[1]
