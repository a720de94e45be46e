"""`evaluate` on models that are no language models."""

import copy
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.checkpoints import error
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import scaledmm
from scaledmm.cli.main import main


class Two(torch.nn.Module):
    def forward(self, x):
        return {"masked": torch.cat([x, torch.tensor([-math.inf])]), "twice": 2 * x, "best": x.argmax()}


def test_distance_and_cosine_by_hand():
    def model(x):
        return {"twice": 2 * x + torch.tensor([4.0, -3.0]), "masked": Two()(x)["masked"]}

    report = scaledmm.evaluate(model, Two(), [(torch.tensor([3.0, 4.0]),)] * 2)
    assert (report.distance, report.cosine) == pytest.approx((5 / 10, 100 / (10 * 125**0.5)))
    assert [(each.name, each.distance) for each in report.outputs] == [("output.twice", 0.5), ("output.masked", 0)]
    assert math.isnan(scaledmm.evaluate(lambda x: Two()(x) | {"twice": x * math.nan}, Two(), torch.ones(2)).distance)
    with pytest.raises(scaledmm.InputError, match=r"the model gives \[2\], but the original \[3\], \[2\]"):
        scaledmm.evaluate(lambda x: x, Two(), torch.ones(2))


def test_a_folder_against_a_program_and_the_ranking_of_its_module(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    original = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))).requires_grad_(False)
    quantised, x = copy.deepcopy(original).bfloat16(), torch.randn(4, 32).bfloat16()
    quantised[1].weight *= 1.5
    quantize_(quantised, Float8WeightOnlyConfig())
    (model := scaledmm.compile(quantised, (x,))).save("model")
    scaledmm.save_program(torch.export.export(original, (x.float(),)), "original.pt2")
    save_file({"input": x}, "x.safetensors")

    assert main(["evaluate", "model", "--against", "original.pt2", "--input", "x.safetensors", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["distance"] == pytest.approx(error(model(x), original(x.float())))
    assert main(["evaluate", "model", "--against", "original.pt2"]) == 2
    assert "--input" in capsys.readouterr().err

    layers = scaledmm.evaluate(quantised, original, (x,), layers=True).layers
    alone = original[2](quantised[1](original[0](x.float()).bfloat16()).float())
    assert (len(layers), layers[0].name, layers[0].harm) == (3, "1", pytest.approx(error(alone, original(x.float()))))


def test_against_an_encoder_s_checkpoint(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    masked = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    masked.save_pretrained(tmp_path)
    inputs = {"input_ids": torch.arange(12).view(2, 6)}
    hidden = scaledmm.evaluate(lambda **given: 1.25 * masked.bert(**given)[0], tmp_path, inputs)
    logits = scaledmm.evaluate(lambda **given: {"logits": 0.5 * masked(**given).logits}, tmp_path, inputs)
    assert (hidden.distance, logits.distance) == pytest.approx((0.25, 0.5), rel=1e-4)
