"""Tensors are found, rearranged and ignored as transformers does it, in the layouts that publishers use."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.architectures import BY_NAME, saved_model, tokens, tool_s_logits
from support.checkpoints import eager_logits, edit_json, edited, error, expected, in_eager, random_model
from support.publishers import PUBLISHED, published
from transformers import conversion_mapping, core_model_loading

import scaledmm
from scaledmm import checkpoints
from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.models import assembly
from scaledmm.checkpoints.models.layers import latent, stored_linears
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields


def with_wide_activations(folder, config):
    """transformers has no rounding of activations on a CPU. The tools' own fixtures test ours."""
    quantisation = read_quantisation(folder, config)

    def scheme_of(name):
        scheme = quantisation.scheme_of(name)
        return scheme and dataclasses.replace(scheme.weight_only, leftover=scheme.calibration or scheme.leftover)

    return dataclasses.replace(quantisation, scheme_of=scheme_of)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.always("Kimi-K2.5", "DeepSeek-V4-NVFP4", "Llama", "MiniMax", "Qwen3-VL", "Step")
def test_a_publisher_s_layout_gives_transformers_logits(name, tmp_path):
    (folder, model), ids = published(name, tmp_path), tokens(1, 14)
    with mock.patch.object(assembly, "read_quantisation", with_wide_activations):
        assert error(eager_logits(folder, ids), model(ids).logits) < 2e-5


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def test_gpt_2_as_it_is_published(tmp_path):
    """It has no prefix, holds its masks, and stores its linears transposed."""
    model, ids = random_model("gpt2", num_key_value_heads=6), tokens(1, 9)
    model.save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 9, 9), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    change_tensors(tmp_path, lambda found: {name.removeprefix("transformer."): x for name, x in found.items()} | masks)
    assert error(eager_logits(tmp_path, ids), model(ids).logits) < 2e-5
    assert 1e-3 < error(eager_logits(tmp_path, ids, "fp8"), model(ids).logits) < 0.2
    with pytest.raises(scaledmm.UnsupportedProgramError, match="c_attn is not stored as a linear's weight"):
        checkpoints.quantize_to(tmp_path, tmp_path / "out", quantize="fp8")


def test_tensors_that_transformers_computes_from_stored_ones(tmp_path):
    """This converter keeps the name, so reading the tensor as it is would be wrong without a word."""
    turned = core_model_loading.WeightConverter("o_proj.weight", "o_proj.weight", [core_model_loading.Transpose()])
    parts = [f"{each}_proj.weight" for each in "qkv"]
    split = core_model_loading.WeightConverter("qkv.weight", parts, [core_model_loading.Chunk()])
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # fills the table
    with mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache, llama=[turned, split]):
        model, ids = saved_model("llama", tmp_path, num_key_value_heads=6), tokens(1, 9)
        assert "model.layers.0.self_attn.qkv.weight" in Tensors(tmp_path)
        assert error(eager_logits(tmp_path, ids), model(ids).logits) < 2e-5


def test_one_tensor_under_two_names_is_refused(tmp_path):
    saved_model("nemotron_h", tmp_path)
    change_tensors(tmp_path, lambda found: found | {"model.norm_f.weight": torch.ones(96)})
    with pytest.raises(scaledmm.InputError, match=r"both backbone\.norm_f\.weight and model\.norm_f\.weight"):
        assembly.assemble(tmp_path, None, None)


def test_an_unused_tensor_within_a_wrapper_s_language_model_is_refused(tmp_path):
    extra = {"model.language_model.layers.0.mlp.up_proj.input_scale": torch.ones(1)}
    edited(BY_NAME["transformers-qwen3_5-fp8_finegrained"], tmp_path, tensors=lambda found: found.update(extra))
    with pytest.raises(scaledmm.InputError, match=r"unused tensors.*input_scale$"):
        assembly.assemble(tmp_path, None, None)


def test_fp8_experts_stacked_as_transformers_holds_them(tmp_path):
    def stack(tensors):
        for experts in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
            count = sum(name.startswith(experts) and name.endswith("down_proj.weight") for name in tensors)
            for whole, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
                for end in ("", "_scale_inv"):
                    each = [[tensors.pop(f"{experts}.{e}.{part}.weight{end}") for part in parts] for e in range(count)]
                    tensors[f"{experts}.{whole}{end}"] = torch.stack(list(map(torch.cat, each)))

    fixture = BY_NAME["transformers-qwen3_moe-fp8_finegrained"]
    ids, wanted = tool_s_logits(fixture)
    assert error(in_eager(edited(fixture, tmp_path, tensors=stack)).logits(ids.numpy()), wanted) < 1e-3


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("compressed-tensors-mxfp8", "MXFP8"), ("compressed-tensors-fp8_dynamic", "FP8_PER_CHANNEL_PER_TOKEN")],
)
def test_modelopt_s_forms_of_compressed_tensors_formats(name, algorithm, tmp_path):
    section = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    edited(name, tmp_path, lambda config: config.update(quantization_config=section))
    assert error(eager_logits(tmp_path, expected(name)["input_ids"]), expected(name)["logits"]) < 1e-3


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-tensors-mxfp4", "compressed-tensors-fp8"])
def test_a_latent_is_rounded_as_the_stored_linear_would_round_it(name, tmp_path):
    folder, linear = edited(name, tmp_path), "model.layers.0.self_attn.k_proj"
    scheme = read_quantisation(folder, Fields.read(folder / "config.json")).scheme_of(linear)
    stored, x = stored_linears.plain(Tensors(folder), linear, 64, 128, scheme), torch.randn(5, 128)
    layers = stored_linears.layer_of(stored, scheme), latent._identity(scheme, 128, stored)
    for layer in layers:
        vars(layer.module).update({key: tensor.load() for key, tensor in layer.tensors.items()})
    with scaledmm.emulate():
        wanted, rounded = (layer.module(x) for layer in layers)
    assert error(rounded @ latent._dequantised(scheme, stored).T, wanted) < 1e-6 < error(rounded, x)


def test_a_window_of_0_counts_only_where_a_layer_has_a_window(tmp_path):
    for kind in ("qwen2", "mistral"):
        model, ids = saved_model(kind, tmp_path / kind), tokens(1, 9)
        edit_json(tmp_path / kind / "config.json", lambda config: config.update(sliding_window=0))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "qwen2").requires_grad_(False)
    assert error(eager_logits(tmp_path / "qwen2", ids), model(ids).logits) < 2e-5
    with pytest.raises(scaledmm.InputError, match="sliding_window is 0, which hides every token"):
        assembly.assemble(tmp_path / "mistral", None, None)
