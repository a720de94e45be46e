"""Dynamic sizes through TOSA's shape extension: in Arm's reference model, and read back."""

import json
import re

import pytest
import torch
from support import transformer_models
from support.tosa_tools import validate
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import emitting


class Pooled(torch.nn.Module):
    """As sentence-transformers pools."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        hidden, weights = self.encoder(ids, mask).float(), mask[..., None].float()
        return hidden[:, 0], torch.nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def tokens(batch, length):
    ids = torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))
    return ids, (torch.arange(length) < length - torch.arange(batch)[:, None] % length).long()


def written(program, folder):
    validate(text := emitting.to_tosa(program, Options(targets.resolve("cpu"))).text)
    (folder / "m.mlir").write_text(text)
    return folder / "m.mlir"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """In float32, where a rounding seldom flips a code of the next quantiser."""
    module = Pooled(scaledmm.quantize(transformer_models.unquantised("minilm")[0].float(), "mxfp8"))
    program = torch.export.export(module, tokens(2, 8), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2)
    return module, program, written(program, tmp_path_factory.mktemp("encoder"))


def test_an_encoder_s_matmuls_come_back_tuned(encoder, capsys):
    assert main(["inspect", str(encoder[2]), "--json"]) == 0
    assert ["fused quantiser" in call["kernel"] for call in json.loads(capsys.readouterr().out)["calls"]] == [True] * 6


@pytest.mark.exhaustive
def test_an_encoder_is_read_back_with_a_dynamic_batch_and_length(encoder):
    module, _, path = encoder
    model = scaledmm.compile(path, threads=1)
    for sizes in (2, 8), (1, 1), (1, 19), (5, 3), (3, 70):
        with scaledmm.emulate():
            for got, wanted in zip(model(*tokens(*sizes)), module(*tokens(*sizes)), strict=True):
                assert got.shape == wanted.shape and (got - wanted).norm() < 2**-6 * wanted.norm(), sizes
    with pytest.raises(scaledmm.InputError, match="sizes"):
        model(*tokens(1, 513))  # past the position embeddings


def test_an_encoder_in_arms_model_at_another_size(encoder):
    report = scaledmm.verify(encoder[1], tokens(3, 5), tosa=True)
    assert report.ok, report


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950"])
def test_an_encoder_compiles_for_gpus(encoder, target, tmp_path):
    assert main(["compile", str(encoder[2]), "--target", target, "-o", str(tmp_path / "out")]) == 0


class Sizes(torch.nn.Module):
    def forward(self, x):
        n = x.shape[0]
        counts = torch.arange(n), torch.arange(3 - n, 2 * n, 3), x.new_full((1,), (3 - n) // 4 + (5 - n) % 3)
        return *counts, x[-2:], x[1::2], x[n // 2], torch.nn.functional.pad(x, (-1, -n % 4))


def test_arithmetic_on_sizes(tmp_path):
    program = torch.export.export(Sizes(), (torch.arange(7),), dynamic_shapes=({0: Dim.AUTO},))
    model = scaledmm.compile(written(program, tmp_path), threads=1)
    for n in 4, 7, 1024, 1025, 2**20 + 3:  # each further digit of the count
        torch.testing.assert_close(tuple(model(x := torch.arange(n) * 3)), Sizes()(x))


def test_a_shape_is_divided_only_by_a_positive_size(tmp_path):
    (tmp_path / "m.mlir").write_text(
        re.sub(
            r"\bS\b",
            "!tosa.shape<1>",
            """func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
              %m = "tosa.dim"(%x) {axis = 0 : i32} : (tensor<?xf32>) -> S
              %n = "tosa.dim"(%y) {axis = 0 : i32} : (tensor<?xf32>) -> S
              %start = "tosa.mod_shape"(%m, %n) : (S, S) -> S
              %count = "tosa.div_ceil_shape"(%m, %n) : (S, S) -> S
              %z = "tosa.slice"(%x, %start, %count) : (tensor<?xf32>, S, S) -> tensor<?xf32>
              return %z : tensor<?xf32>
            }""",
        )
    )
    model, x = scaledmm.compile(tmp_path / "m.mlir", threads=1), torch.arange(8.0)
    assert model(x, x[:3]).tolist() == [2, 3, 4]
    with pytest.raises(scaledmm.InputError, match="sizes"):
        model(x, x[:0])
