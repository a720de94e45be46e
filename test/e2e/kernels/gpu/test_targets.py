"""Every recipe on every CUDA target: its instruction is in the assembly, and its numbers are right when it runs."""

import pytest
import torch
from support.gpu import launches, mutants, simulation
from support.gpu.builds import assert_all_within_bound, build, exported

import scaledmm
from scaledmm.gpu_check.cases import dynamic_rows, every_recipe
from scaledmm.targets.gpu import GPUS

# The instruction for: FP8 with float scales, the same in fnuz, MXFP8 with few rows, MXFP4, NVFP4, and NVFP4 with few.
EXPECTED = {
    "cuda:sm_80": ["mma.sync bf16"] * 6,
    "cuda:sm_86": ["mma.sync bf16"] * 6,
    "cuda:sm_89": ["mma.sync fp8", *["mma.sync bf16"] * 5],
    "cuda:sm_90": ["wgmma fp8", *["mma.sync bf16"] * 2, *["wgmma bf16"] * 2, "mma.sync bf16"],
    "cuda:sm_100": ["tcgen05.mma fp8", "mma.sync bf16", *["tcgen05.mma block-scaled"] * 4],
    "cuda:sm_120": ["mma.sync fp8", "mma.sync bf16", *["mma.sync block-scaled"] * 4],
}
EXPECTED |= {"cuda:sm_103": EXPECTED["cuda:sm_100"], "cuda:sm_121": EXPECTED["cuda:sm_120"]}
# The oldest that has the architecture and its instructions, for IREE's kernels and for Triton's.
PTX_VERSIONS = {
    "cuda:sm_80": {"7.3", "7.8"},
    "cuda:sm_86": {"7.3", "7.8"},
    "cuda:sm_89": {"7.8", "8.4"},
    "cuda:sm_90": {"7.8", "8.0", "8.6"},
    "cuda:sm_100": {"8.6", "8.8"},
    "cuda:sm_103": {"8.8"},
    "cuda:sm_120": {"8.7", "8.8"},
    "cuda:sm_121": {"8.8"},
}
TARGETS = [gpu.target.name for gpu in GPUS if gpu.backend == "cuda"]


def expected_instructions(target):
    fp8, fnuz, *block_scaled = EXPECTED[target]
    return [fp8, fp8, fnuz, fp8, fp8, fp8, *block_scaled]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.always("sm_90", "sm_100", "sm_120")
def test_every_recipe(target, tmp_path):
    module, expected = every_recipe(), expected_instructions(target)
    made = build(tmp_path, exported(module), target)
    assert [label[: len(name)] for label, name in zip(made.labels(), expected, strict=True)] == expected
    assert made.matrix_instructions() == sorted(expected)
    assert made.ptx_versions() == PTX_VERSIONS[target]
    (results,), ran = launches.record(made.folder, [module.inputs()], target)
    assert_all_within_bound(results, module.calls)
    mutants.assert_each_kind_is_needed(next(each for each in ran if each.name.startswith("many_rows")))
    made.assert_assembles_well()


def taller_calls():
    """On both sides of the switch between the kernels for few rows and for many."""
    return [[call.with_rows(rows) for call in dynamic_rows().calls] for rows in (1, 17, 64, 65, 131)]


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("cuda:sm_90", ["mma.sync bf16", "wgmma bf16", "wgmma fp8", "wgmma fp8"]),
        ("cuda:sm_100", ["tcgen05.mma block-scaled"] * 2 + ["tcgen05.mma fp8"] * 2),
        ("cuda:sm_120", ["mma.sync block-scaled"] * 2 + ["mma.sync fp8"] * 2),
    ],
)
def test_a_dynamic_m_stays_on_the_matrix_units(target, instructions, tmp_path):
    module, sets = dynamic_rows(), taller_calls()
    made = build(tmp_path, exported(module, dynamic_m=True), target)
    assert made.matrix_instructions() == instructions
    assert made.spilled_bytes() == 0
    run = simulation.run(made.folder, [module.inputs(calls) for calls in sets], target)
    for results, calls in zip(run.results, sets, strict=True):
        assert_all_within_bound(results, calls)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.always("sm_120")
def test_the_portable_kernels(target, tmp_path):
    """Every recipe for one target. The IR does not depend on the architecture, so two recipes do for the others."""
    module, dynamic_m = every_recipe() if target == "cuda:sm_90" else dynamic_rows(), target == "cuda:sm_120"
    made, sets = (
        build(tmp_path, exported(module, dynamic_m), target, "portable"),
        taller_calls() if dynamic_m else [module.calls],
    )
    assert all("portable" in label for label in made.labels())
    assert made.ptx_versions() == {min(PTX_VERSIONS[target])}
    run = simulation.run(made.folder, [module.inputs(calls) for calls in sets], target)
    for results, calls in zip(run.results, sets, strict=True):
        assert_all_within_bound(results, calls)


def test_every_recipe_on_vulkan(vulkan):
    module = every_recipe()
    assert_all_within_bound(scaledmm.compile(exported(module), target="vulkan")(*module.inputs()), module.calls)


def test_a_dynamic_m_on_vulkan(vulkan):
    module = dynamic_rows()
    model = scaledmm.compile(exported(module, dynamic_m=True), target="vulkan")
    for calls in taller_calls():
        assert_all_within_bound(model(*module.inputs(calls)), calls)


def test_a_wide_norm_of_bfloat16_on_vulkan(vulkan):
    norm, x = torch.nn.RMSNorm(192, dtype=torch.bfloat16).requires_grad_(False), torch.randn(70, 192).bfloat16()
    program = torch.export.export(norm, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(scaledmm.compile(program, target="vulkan")(x), norm(x))
