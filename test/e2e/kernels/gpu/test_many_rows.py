"""The kernels for many rows at sizes that take several tiles and steps, and the ways in which they load."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from support.calls import Matmuls, draw
from support.checkpoints import error
from support.gpu import simulation
from support.gpu.builds import assert_all_within_bound, build

import scaledmm
from scaledmm.comparison import tolerances
from scaledmm.runtime.artifact import folder as artifact

F32 = torch.float32
TMA = ["cuda:sm_90", "cuda:sm_100", "cuda:sm_120"]


def kernels_of(made, purpose):
    """The PTX of each, and what it was compiled from."""
    texts = [file.read_text() for file in made.dump.glob(f"*{purpose}*.ptx")]
    return [(text, json.loads(text.partition("\n")[0].removeprefix("//"))) for text in texts]


@pytest.mark.parametrize("target", TMA)
@pytest.mark.always("sm_90")
def test_each_block_goes_through_several_tiles_by_tma(target, tmp_path):
    """The interpreter has two multiprocessors. K has more steps than there are buffers, and M ends within a tile."""
    calls = [replace(draw("rowwise", 330, 256, 640, bias=F32), fast_accum=True), draw("1x128_128x128", 330, 130, 384)]
    calls += [draw("mxfp8", 330, 256, 640, swizzle=0), draw("nvfp4", 140, 400, 768)] * (target != "cuda:sm_90")
    module = Matmuls(calls)
    made = build(tmp_path, module.export(), target)
    assert all(" with TMA" in label for label in made.labels())
    for ptx, _ in kernels_of(made, "many_rows"):
        assert "cp.async.bulk.tensor" in ptx and ("setmaxnreg" in ptx) == (target != "cuda:sm_120")
    assert_all_within_bound(simulation.run(made.folder, [module.inputs()], target).results[0], calls)
    made.assert_assembles_well()


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_100", "cuda:sm_120"])
def test_a_quantiser_swizzles_its_scales(target, tmp_path):
    module, x = torchao_models.quantised_mlp("nvfp4", 128), torchao_models.activations(150, 128)
    made = build(tmp_path, torch.export.export(module, (x,)), target)
    got = simulation.as_tensor(*simulation.run(made.folder, [(x,)], target).results, torch.bfloat16)
    with scaledmm.emulate():
        assert error(got, module(x)) < 2**-8


class Sixteen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(128, 256, dtype=torch.bfloat16).requires_grad_(False)

    def forward(self, q, k, v):
        attend = F.scaled_dot_product_attention
        whole = attend(q, k[:, :, :256], v[:, :, :256], enable_gqa=True)
        return self.linear(q).float(), attend(q, k, v, is_causal=True, enable_gqa=True).float(), whole.float()


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [*TMA, "cuda:sm_89", "rocm:gfx942", "rocm:gfx950"])
def test_a_plain_linear_and_attention_with_wide_heads(target, tmp_path):
    torch.manual_seed(0)
    module, inputs = Sixteen(), tuple(torch.randn(1, *x, 128).bfloat16() for x in ((2, 300), (1, 280), (1, 280)))
    made = build(tmp_path, torch.export.export(module, inputs), target)
    assert [" with TMA" in label for label in made.labels()] == [target in TMA] * 3
    for got, wanted in zip(simulation.run(made.folder, [inputs], target).results[0], module(*inputs), strict=True):
        assert tolerances.elementwise(torch.tensor(got).bfloat16(), wanted.bfloat16()).max() <= 1
    made.assert_assembles_well()


class Causal(torch.nn.Module):
    def forward(self, q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True), k + 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_100"])
def test_specialised_warps_read_nothing_without_queries(target, tmp_path):
    q, k = torch.randn(2, 1, 2, 5, 16).half()
    sizes = {2: torch.export.Dim("queries", min=0)}, None
    made = build(tmp_path, torch.export.export(Causal(), (q.clone(), k.clone()), dynamic_shapes=sizes), target)
    (nothing, _), (got, _) = simulation.run(made.folder, [(q[:, :, :0], k), (q, k)], target).results
    assert nothing.shape == (1, 2, 0, 16) and error(got, Causal()(q, k)[0]) < 1e-3


@pytest.mark.parametrize("target", ["cuda:sm_89", "cuda:sm_120"])
@pytest.mark.always("sm_89")
def test_shared_memory_holds_two_steps_of_the_widest_tile(target, tmp_path):
    call = replace(draw("rowwise", 70, 256, 256), fast_accum=True)
    made = build(tmp_path, (module := Matmuls([call])).export(), target)
    ((_, spec),), launches = kernels_of(made, "many_rows"), artifact.read(made.folder).manifest.launches
    plan = spec["constants"]["PLAN"]
    assert plan["y"]["tile"] == 256 and launches[spec["name"]].shared_bytes >= 2 * (128 + 256) * plan["tile_k"]
    assert_all_within_bound(simulation.run(made.folder, [module.inputs()], target).results[0], [call])


@pytest.mark.exhaustive
def test_the_tool_finds_each_vendor_s_main_loop():
    tool = Path(__file__).parents[4] / "tools" / "gpu_loops"
    command = [sys.executable, tool, "h100", "mi355x", "--kernels", "fp8-fast", "--instructions"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "(64x256x32)" in shown and " 4 QGMMA," in shown and re.search(r"\d+ buffer_load_dwordx4,", shown)
