"""A table of tiles from the GPU check, split K, and what `inspect` shows of each kernel."""

import json
import math

import pytest
import torch
from support.calls import Matmuls, draw
from support.gpu import simulation
from support.gpu.builds import assert_all_within_bound, build, exported

import scaledmm
from scaledmm.cli.main import main
from scaledmm.targets.gpu import BY_NAME

MODULE = Matmuls([draw("nvfp4", 3, 64, 1152, swizzle=0, result=torch.float32)])


def row(n, warps, stages, target="cuda:sm_80"):
    tile = {"x": 16, "y": 16, "depth": 128, "warps": warps, "stages": stages}
    return {"target": target, "recipe": "NVFP4", "m": 16, "n": n, "k": 1024, "tile": tile}


def table(folder, *rows, encoding="utf-8"):
    (folder / "tiles.json").write_text(json.dumps({"tiles": rows}), encoding)
    return folder / "tiles.json"


def resources(capsys, *arguments):
    assert main(["inspect", *map(str, arguments), "--resources", "--json"]) == 0
    return [each for each in json.loads(capsys.readouterr().out)["resources"] if each["grid"]]


def test_the_nearest_shape_s_tile_is_used_if_it_is_one_of_the_kernel_s(tmp_path, capsys):
    rows = row(8192, 8, 2), row(128, 4, 4), row(64, 3, 1), row(64, 8, 2, "cuda:sm_90")
    made = build(tmp_path, exported(MODULE), "a100", tuning=table(tmp_path, *rows, encoding="utf-8-sig"))
    assert made.labels() == ["mma.sync bf16, tiles of 16 x 16 x 128, 4 warps, 4 stages"]
    assert [each["threads"] for each in resources(capsys, made.folder)] == [128]
    first, second = simulation.run(made.folder, [MODULE.inputs()] * 2, "cuda:sm_80").results
    assert_all_within_bound(first, MODULE.calls)
    assert first[0].tobytes() == second[0].tobytes()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(64, 4, 4, "cuda:sm_90")], "has tiles for cuda:sm_90, and none for cuda:sm_80; run the GPU check there"),
        ([row(0, 4, 4)], "has a size below 1"),
        ([row(64, "four", 4)], "is not a table from the GPU check.*warps"),
    ],
)
def test_a_bad_table_is_refused(rows, message, tmp_path):
    with pytest.raises(scaledmm.InputError, match=message):
        scaledmm.compile(exported(MODULE), target="a100", tuning=table(tmp_path, *rows))


@pytest.mark.parametrize(("target", "fp8"), [("h100", torch.float8_e4m3fn), ("mi300x", torch.float8_e4m3fnuz)])
@pytest.mark.always("h100")
def test_at_a_model_s_sizes_every_multiprocessor_has_work_and_nothing_spills(target, fp8, tmp_path, capsys):
    recipes = {"nvfp4": {}, "rowwise": {"a": fp8, "b": fp8}}
    calls = [
        draw(x, m, 1024, 4096, swizzle=0, values="zero", **types) for x, types in recipes.items() for m in (1, 512)
    ]
    scaledmm.save_program(Matmuls(calls, "").export(), tmp_path / "calls.pt2")
    kernels = resources(capsys, tmp_path / "calls.pt2", "--target", target)
    blocks = [math.prod(map(int, each["grid"].split(" x "))) for each in kernels if each["kernel"].startswith("few")]
    assert len(kernels) == 4 and len(blocks) == 2 and min(blocks) >= BY_NAME[target].multiprocessors
    assert all(16 < each["registers"] <= 256 and each["shared_bytes"] and not each["spilled_bytes"] for each in kernels)
