"""Whole quantised models as TOSA: right in Arm's reference model, and given tuned kernels when they are read back."""

import json

import pytest
import torch
from support import torchao_models, transformer_models
from support.checkpoints import FIXTURES

import scaledmm
from scaledmm.cli.main import main
from scaledmm.kernels.tosa import arithmetic


@pytest.mark.parametrize(
    ("name", "recipe", "tosa"),
    [
        ("minilm", "mxfp4", "matmul_t"),
        ("vit", "nvfp4", True),
        ("whisper", "fp8_per_row", "matmul_t"),
        ("smollm2", "mxfp8", True),
    ],
)
def test_one_layer_equals_eager(name, recipe, tosa):
    report = scaledmm.verify(*transformer_models.quantised(name, recipe), tosa=tosa)
    assert report.ok, report
    assert sum(row.kind == "matmul" and row.recipe != "unquantised" for row in report.rows) >= 6


class EachRecipe(torch.nn.ModuleList):
    def __init__(self):
        linears = {recipe: torch.nn.Sequential(torch.nn.Linear(64, 64)).bfloat16() for recipe in torchao_models.RECIPES}
        x = torchao_models.activations(8, 64)
        super().__init__(torchao_models.quantise(linear, recipe, x) for recipe, linear in linears.items())

    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    module, x, path = EachRecipe(), torchao_models.activations(8, 64), tmp_path_factory.mktemp("tosa") / "model.pt2"
    scaledmm.save_program(torch.export.export(module, (x,)), path)
    return module, x, path


@pytest.mark.parametrize("tosa_op", ["matmul_t_block_scaled", "matmul_t"])
@pytest.mark.parametrize("suffix", [".mlir", ".tosa"])
@pytest.mark.always(".tosa-matmul_t_block_scaled")
def test_reading_back_fuses_each_quantiser(tosa_op, suffix, saved, capsys):
    module, x, path = saved
    emitted = path.with_suffix(suffix)
    assert main(["compile", str(path), "--emit", "tosa", "--tosa-op", tosa_op, "-o", str(emitted)]) == 0
    for target in "cpu", "cuda:sm_100", "rocm:gfx950":
        kernels = []
        for source in path, emitted:
            capsys.readouterr()
            assert main(["inspect", str(source), "--json", "--target", target]) == 0
            kernels.append([call["kernel"] for call in json.loads(capsys.readouterr().out)["calls"]])
        assert kernels[0] == kernels[1] and len(kernels[0]) == 5 and "portable" not in str(kernels)
    with scaledmm.emulate():
        torch.testing.assert_close(list(scaledmm.compile(emitted, threads=1)(x)), module(x))


def test_verify_sees_a_quantiser_that_is_a_step_off(saved, monkeypatch, capsys):
    command = ["verify", str(saved[2]), "--tosa"]
    assert main(command) == 0
    divide = arithmetic.divide_moderate
    monkeypatch.setattr(arithmetic, "divide_moderate", lambda x, divisor: divide(x, divisor) * 1.001)
    assert main(command) == 1
    assert "DIFFERS" in capsys.readouterr().out


class Ops(torch.nn.Module):
    def forward(self, x, ids, mask):
        counts = torch.arange(5) * 2 - ids
        return (
            *(x == 0.1, x != x[0], ids < 1.5, ids >= counts, mask <= (ids > 0), mask & ~(x > 0), mask | ids.bool()),
            *(torch.add(x, ids, alpha=2), 1 - x, torch.sub(counts, mask.long(), alpha=3), x / -3, x**3, ids / 2),
            *(torch.where(mask, x, 0.1), x.masked_fill(mask, -torch.inf), x.new_full((2,), 0.3), mask.to(x.dtype)),
            *(x[ids], x[ids[:, None], ids - 1], mask[ids], counts[ids]),
            *(torch.nn.functional.gelu(x, approximate=kind) for kind in ("none", "tanh")),
            torch.nn.functional.silu(x),
        )


def test_the_ops_that_have_tosa_of_our_own():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(3, 5) * 2, torch.full((1, 5), 0.1)]).bfloat16()
    inputs = x, torch.tensor([0, -1, 2, 3, -3]), torch.tensor([True, False, True, True, False])
    report = scaledmm.verify(Ops(), inputs, tosa=True)
    assert report.ok, report


def test_what_arm_s_model_cannot_run():
    with pytest.raises(scaledmm.InputError, match="no target"):
        scaledmm.verify(torch.nn.ReLU(), (torch.ones(4),), kernels="portable", tosa=True)


@pytest.mark.exhaustive
def test_a_checkpoint_s_prefill_equals_eager():
    assert main(["verify", str(FIXTURES / "modelopt-fp8"), "--context", "32", "--tosa"]) == 0
