"""What each tool's config means: its spellings, its KV cache, and the kinds that no stored checkpoint covers."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import FIXTURES, eager_logits, edit_json, edited, error, expected
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import scaledmm
from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.models.layers import stored_linears
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.importer.custom_ops.quantisers import quantise

ATTENTION = "model.layers.0.self_attn"
LINEAR = f"{ATTENTION}.q_proj"
E4M3 = torch.float8_e4m3fn
FP8_CACHE = {"num_bits": 8, "type": "float", "dynamic": False}
AUTOFP8, BLOCKS, QUARK, TORCHAO = (
    "autofp8-llama-fp8_static",
    "transformers-fp8_finegrained",
    "quark-llama-mxfp4",
    "torchao-qwen3-fp8_row",
)


def config_of(name, changes=None):
    """A fixture's quantisation config. A key of `changes` is a path, and `...` deletes it."""
    config = json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
    for path, value in (changes or {}).items():
        *parents, key = path.split("/")
        node = config
        for parent in parents:
            node = node[parent]
        node.pop(key) if value is ... else node.update({key: value})
    return config


def read(config, folder):
    return read_quantisation(folder, Fields({"quantization_config": config}, ""))


def run_linear(config, tensors, x, n, folder):
    save_file({f"{LINEAR}.{key}": tensor for key, tensor in tensors.items()}, folder / "model.safetensors")
    stored = Tensors(folder)
    layer = stored_linears.stored(stored, LINEAR, n, x.shape[1], read(config, folder).scheme_of(LINEAR))
    stored.check_all_used()
    for key, tensor in layer.tensors.items():
        setattr(layer.module, key, tensor.load())
    with scaledmm.emulate():
        return layer.module(x)


def operands():
    torch.manual_seed(0)
    return torch.randn(8, 256) * torch.logspace(-2, 3.5, 8)[:, None], torch.randn(128, 256)


def row_errors(got, wanted):
    return max(map(error, got, wanted))


@pytest.mark.parametrize("stored_as", [torch.float8_e8m0fnu, torch.uint8, torch.float32], ids=str)
def test_power_of_two_block_scales(stored_as, tmp_path):
    def quantise(values, rows):
        config = transformers.FineGrainedFP8Config(weight_block_size=(rows, 128), scale_fmt="ue8m0")
        elements, scales = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x": values}).values()
        each = scales.float().repeat_interleave(rows, 0).repeat_interleave(128, 1)
        return elements, scales, elements.float() * each

    x, weight = operands()
    elements, scales, weight = quantise(weight, 128)
    scales = scales.float() if stored_as == torch.float32 else scales.view(stored_as)
    config = json.loads(transformers.FineGrainedFP8Config(scale_fmt="ue8m0").to_json_string(use_diff=False))
    got = run_linear(config, {"weight": elements, "weight_scale_inv": scales}, x, 128, tmp_path)
    assert row_errors(got, quantise(x, 1)[2] @ weight.T) < 1e-6


@pytest.mark.parametrize("bound", [1200.0, 3])
def test_fbgemm_bounds_a_token_s_scale(bound, tmp_path):
    """FBGEMM's kernel needs a GPU, so its arithmetic is written out."""

    def quantise(values, bound):
        factor = 448 / values.abs().amax(1, keepdim=True).clamp(1e-12, bound)
        return (values * factor).clamp(-448, 448).to(E4M3), 1 / factor

    x, weight = operands()
    (elements, scales), (x_elements, x_scales) = quantise(weight, None), quantise(x, bound)
    config = json.loads(transformers.FbgemmFp8Config(bound).to_json_string(use_diff=False))
    got = run_linear(config, {"weight": elements, "weight_scale": scales}, x, 128, tmp_path)
    assert row_errors(got, (x_elements.float() * x_scales) @ (elements.float() * scales).T) < 1e-6


def test_the_activations_of_fp4_experts_round_as_those_of_deepseek_s_other_linears(tmp_path):
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0"}
    scheme_of = read_quantisation(
        tmp_path, Fields({"quantization_config": config, "expert_dtype": "fp4"}, "")
    ).scheme_of
    x, found = operands()[0], []
    for name, block in ("layers.0.ffn.experts.0.w1", 32), ("layers.0.ffn.shared_experts.w1", 128):
        elements, scales = quantise(x, scheme_of(name).rule, None)
        found.append(elements.float() * scales.float().repeat_interleave(block, 1))
    is_normal = x.abs() > x.abs().amax(1, keepdim=True) / 14000
    assert torch.equal(found[0][is_normal], found[1][is_normal]) and row_errors(*found) < 1e-5


def test_torchao_weights_alone(tmp_path):
    from torchao.quantization import Float8Tensor, Float8WeightOnlyConfig

    x, weight = operands()
    weight = Float8Tensor.from_hp(weight)
    config = json.loads(transformers.TorchAoConfig(Float8WeightOnlyConfig()).to_json_string(use_diff=False))
    got = run_linear(config, {"_weight_qdata": weight.qdata, "_weight_scale": weight.scale}, x, 128, tmp_path)
    assert row_errors(got, x @ weight.dequantize().T) < 1e-6


def test_mistral_s_names_for_static_scales(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            new = name.replace("weight_scale", "weight_scale_inv").replace("input_scale", "activation_scale")
            tensors[new] = tensors.pop(name)

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder, tool = edited(AUTOFP8, tmp_path, lambda c: c.update(quantization_config=config), rename), expected(AUTOFP8)
    assert error(eager_logits(folder, tool["input_ids"]), tool["logits"]) < 1e-3


def test_modelopt_s_weight_only_layers_may_keep_an_input_scale(tmp_path):
    name, k_proj = "modelopt-nvfp4", f"{ATTENTION}.k_proj"
    tensors = load_file(FIXTURES / name / "model.safetensors")
    own = {key.removeprefix(f"{k_proj}."): tensor for key, tensor in tensors.items() if key.startswith(k_proj)}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {ATTENTION: {"quant_algo": "W4A16_NVFP4"}}}
    assert "input_scale" in own
    assert (
        error(run_linear(config, own, torch.eye(128), 64, tmp_path).T, expected(name)[f"dequantized.{k_proj}"]) < 1e-6
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (BLOCKS, {"fmt": "float8_e4m3fn"}),
        (BLOCKS, {"quant_method": "FP8", "activation_scheme": "Dynamic", "weight_block_size": ...}),
        (AUTOFP8, {"ignored_layers": ...}),
        ("compressed-tensors-fp8_block", {"config_groups/group_0/weights/block_structure": "128x128"}),
        ("modelopt-fp8", {"kv_cache_quant_algo": "none", "quant_algo": "fp8", "quant_method": ...}),
        ("modelopt-fp8", {"ignore": ...}),
        (QUARK, {"exclude": ["re:lm_h.*"], "algo_config": [{"name": "autosmoothquant"}]}),
        (TORCHAO, {"modules_to_not_convert": ["lm_head"]}),
    ],
)
def test_other_spellings_mean_the_same(name, changes, tmp_path):
    clean, other = read(config_of(name), tmp_path), read(config_of(name, changes), tmp_path)
    assert other.scheme_of(LINEAR) == clean.scheme_of(LINEAR) is not None
    assert other.scheme_of("lm_head") is None and other.cache is None


def test_an_old_modelopt_checkpoint(tmp_path):
    name, frequencies = "modelopt-fp8", {f"{ATTENTION}.rotary_emb.inv_freq": torch.ones(16)}
    folder = edited(name, tmp_path, lambda config: config.pop("quantization_config"), lambda t: t.update(frequencies))
    edit_json(folder / "hf_quant_config.json", lambda config: config["quantization"].pop("exclude_modules"))
    assert error(eager_logits(folder, expected(name)["input_ids"]), expected(name)["logits"]) < 1e-3


@pytest.mark.parametrize(
    ("name", "key"),
    [("compressed-tensors-fp8", "ignore"), ("modelopt-fp8", "ignore"), (QUARK, "exclude"), (BLOCKS, "ignored_layers")],
)
def test_a_wrapped_model_s_layers_go_by_either_name(name, key, tmp_path):
    listed = ["lm_head", "model.language_model.layers.0.mlp.up_proj", "language_model.model.layers.1.mlp.up_proj"]
    config = {key: value for key, value in config_of(name, {key: listed}).items() if key != "modules_to_not_convert"}
    scheme_of = read_quantisation(tmp_path, Fields({"text_config": {"quantization_config": config}}, "")).scheme_of
    skipped = [scheme_of(f"language_model.model.layers.{layer}.mlp.up_proj") is None for layer in range(3)]
    assert skipped == [True, True, False] and scheme_of("language_model.lm_head") is None


def test_gpt_oss_quantises_only_experts(tmp_path):
    scheme_of = read({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.1"]}, tmp_path).scheme_of
    names = ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts", "model.layers.10.mlp.experts", LINEAR)
    assert [scheme_of(name) is not None for name in names] == [True, False, True, False]


def quark_outputs(*patterns, **changes):
    spec = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", **changes}
    layer = config_of(QUARK)["global_quant_config"] | {"output_tensors": spec}
    return {"layer_quant_config": dict.fromkeys(patterns, layer)}


@pytest.mark.parametrize(
    ("name", "changes", "stored", "scales"),
    [
        ("modelopt-fp8", {"kv_cache_scheme": FP8_CACHE}, {"k_proj.k_scale": 2, "v_proj.v_scale": 3}, [2, 3]),
        ("modelopt-fp8", {"kv_cache_scheme": "FP8"}, {}, [1, 1]),
        ("compressed-tensors-fp8", {"kv_cache_scheme": FP8_CACHE}, {"k_scale": 2, "v_scale": 3}, [2, 3]),
        (AUTOFP8, {"kv_cache_scheme": "static"}, {"kv_scale": 2}, [2, 2]),
        (AUTOFP8, {"kv_cache_scheme": "static"}, {"k_proj.output_scale": 2, "v_proj.output_scale": 3}, [2, 3]),
        (QUARK, quark_outputs("*k_proj", "*v_proj"), {"k_proj.output_scale": 2, "v_proj.output_scale": 3}, [2, 3]),
    ],
)
def test_where_each_tool_keeps_the_cache_s_scales(name, changes, stored, scales, tmp_path):
    tensors = {f"{ATTENTION}.{key}": torch.tensor(float(value)) for key, value in stored.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    cache, tensors = read(config_of(name, changes), tmp_path).cache, Tensors(tmp_path)
    assert [scale.item() for scale in cache.scales(tensors, ATTENTION)] == scales
    tensors.check_all_used()
    if stored:
        with pytest.raises(scaledmm.InputError, match=r"missing the tensor model\.layers\.1\.self_attn"):
            cache.scales(tensors, "model.layers.1.self_attn")


def test_a_cache_that_only_config_json_asks_for(tmp_path):
    folder = edited("modelopt-fp8", tmp_path)
    assert read(config_of("modelopt-fp8", {"kv_cache_scheme": FP8_CACHE}), folder).cache


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("modelopt-fp8", {"kv_cache_quant_algo": "NVFP4"}, "KV caches"),
        ("modelopt-fp8", {"kv_cache_scheme": FP8_CACHE | {"type": "int"}}, "KV caches"),
        ("modelopt-llama-mixed", {"quantized_layers": {LINEAR: {"quant_algo": "W4A8_AWQ"}}}, "AWQ"),
        ("compressed-tensors-fp8", {"kv_cache_scheme": FP8_CACHE | {"strategy": "attn_head"}}, "KV caches"),
        (AUTOFP8, {"activation_scheme": "dynamic"}, "one dynamic scale a tensor"),
        (BLOCKS, {"fmt": "e5m2"}, "another type"),
        (BLOCKS, {"expert_dtype": "fp4"}, "FP4 experts unless"),
        (BLOCKS, {"expert_dtype": "int4"}, "experts in this format"),
        (QUARK, {"algo_config": [{"name": "rotation"}]}, "rotation"),
        (QUARK, {"export/weight_format": "fake_quantized"}, "not packed"),
        (QUARK, {"global_quant_config/input_tensors/scale_calculation_mode": "floor"}, "floor"),
        (QUARK, {"global_quant_config/input_tensors/dtype": "fp6_e2m3"}, "dynamic fp6_e2m3 per_group activations"),
        (QUARK, {"global_quant_config/weight/group_size": 16}, "other groups"),
        (QUARK, quark_outputs("*q_proj"), "quantised outputs"),
        (QUARK, quark_outputs("*k_proj", is_dynamic=True), "KV caches"),
        (TORCHAO, {"quant_type/default/_type": "Int4WeightOnlyConfig"}, "Int4WeightOnlyConfig"),
        (TORCHAO, {"quant_type/default/_data/granularity": None}, "PerRow"),
        (TORCHAO, {"quant_type/default/_data/activation_value_ub": 10.0}, "bounds"),
        (TORCHAO, {"include_input_output_embeddings": True}, "embeddings"),
    ],
)
def test_what_would_run_differently_is_refused(name, changes, named, tmp_path):
    with pytest.raises(scaledmm.UnsupportedProgramError, match=named):
        read(config_of(name, changes), tmp_path)
