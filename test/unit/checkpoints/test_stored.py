"""Which files of a checkpoint are read, and which values in them are refused."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import FIXTURES, eager_logits, edit_json, edited, random_model

import scaledmm
from scaledmm.checkpoints.models.assembly import assemble


@pytest.mark.parametrize("named", ["tuned.safetensors", "sub/tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read_as_in_transformers(named, tmp_path):
    model, ids = random_model("llama", num_hidden_layers=1), torch.arange(6)[None]
    model.save_pretrained(tmp_path)
    other = model(ids).logits
    model.lm_head.weight.neg_()
    (tmp_path / "sub").mkdir()
    save_file(model.state_dict(), tmp_path / named.removesuffix(".index.json"), {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "tuned.safetensors")}
    (tmp_path / "tuned.safetensors.index.json").write_text(json.dumps(index))
    edit_json(tmp_path / "config.json", lambda config: config.update(transformers_weights=named))
    wanted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits.detach()
    torch.testing.assert_close(wanted, -other)
    torch.testing.assert_close(eager_logits(tmp_path, ids), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights .* only safetensors"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights .* in the checkpoint's folder"),
        ({"transformers_weights": "absent.safetensors"}, "cannot read .*absent.safetensors"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({}, "adapter_config.json describes a PEFT adapter"),
    ],
)
def test_other_files_that_transformers_would_read_are_never_ignored(changes, message, tmp_path):
    edited("modelopt-fp8", tmp_path, config=lambda config: config.update(changes))
    if not changes:
        (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(scaledmm.Error, match=message):
        scaledmm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("fixture", "ending", "value"),
    [
        ("checkpoints/modelopt-nvfp4", "up_proj.weight_scale", 0x7F),
        ("checkpoints/compressed-tensors-nvfp4a16", "up_proj.weight_scale", 0xFF),
        ("checkpoints/compressed-tensors-mxfp4", "up_proj.weight_scale", 0xFF),
        ("checkpoints/compressed-tensors-mxfp8", "up_proj.weight", 0xFF),
        ("checkpoints/compressed-tensors-fp8_dynamic", "up_proj.weight", 0x7F),
        ("checkpoints/compressed-tensors-fp8_dynamic", "up_proj.weight_scale", torch.inf),
        ("checkpoints/modelopt-fp8", "up_proj.weight_scale", torch.nan),
        ("checkpoints/transformers-fp8_finegrained", "up_proj.weight_scale_inv", torch.nan),
        ("checkpoints/modelopt-fp8", "norm.weight", -torch.inf),
        ("architectures/compressed-tensors-qwen3_moe-nvfp4", "experts.1.up_proj.weight_scale", 0x7F),
        ("architectures/openai-gpt_oss-mxfp4", "experts.down_proj_scales", 0xFF),
        ("architectures/openai-gpt_oss-mxfp4", "router.bias", torch.nan),
    ],
)
def test_a_value_that_is_not_finite_is_refused_by_its_tensors_name(fixture, ending, value, tmp_path):
    shutil.copytree(FIXTURES.parent / fixture, tmp_path, dirs_exist_ok=True)
    tensors = load_file(FIXTURES.parent / fixture / "model.safetensors")
    name = next(name for name in tensors if name.endswith(ending))
    tensors[name] = tensors[name].clone()
    (tensors[name].view(torch.uint8) if isinstance(value, int) else tensors[name]).view(-1)[-1] = value
    save_file(tensors, tmp_path / "model.safetensors")
    fault = "an infinity" if abs(value) == torch.inf else "a NaN"
    with pytest.raises(scaledmm.InputError, match=f"{re.escape(name)} holds {fault}"):
        assemble(tmp_path, None, "float32", context=8).filled(lambda tensor: tensor.load())
