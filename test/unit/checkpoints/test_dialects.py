"""Checkpoints as they come, read into modules that run in eager. The expected logits are the quantising tools'."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import FIXTURES, NAMES, eager_logits, edit_json, edited, error, expected, random_model

import scaledmm
from scaledmm.checkpoints.models.assembly import assemble

K_PROJ = "model.layers.0.self_attn.k_proj"

FULL = ["full_attention"] * 2


def assert_gives_logits_of(name, folder):
    tool = expected(name)
    assert error(eager_logits(folder, tool["input_ids"]), tool["logits"]) < 1e-3


def quantisation(**changes):
    return lambda config: config["quantization_config"].update(changes)


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


def weight_only(config):
    group(config)["input_activations"] = None


def drop(*suffixes):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(suffixes)]:
            del tensors[name]

    return change


def layer(folder, name=K_PROJ):
    return assemble(folder, None, "float32").filled(lambda tensor: tensor.load()).get_submodule(name)


@pytest.mark.parametrize("name", NAMES)
def test_each_tool_s_logits(name):
    assert_gives_logits_of(name, FIXTURES / name)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("compressed-tensors")])
def test_weight_only_forms_give_the_tool_s_weight(name, tmp_path):
    folder = edited(name, tmp_path, weight_only, drop("input_scale", "input_global_scale"))
    assert error(layer(folder)(torch.eye(128)).T, expected(name)[f"dequantized.{K_PROJ}"]) < 1e-6


def test_modelopt_weight_only(tmp_path):
    folder = edited("modelopt-nvfp4", tmp_path, quantisation(quant_algo="W4A16_NVFP4"), drop("input_scale"))
    (folder / "hf_quant_config.json").unlink()
    assert error(layer(folder)(torch.eye(128)).T, expected("modelopt-nvfp4")[f"dequantized.{K_PROJ}"]) < 1e-6


def test_a_scale_a_tensor_on_one_side_and_a_row_on_the_other(tmp_path):
    x = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))
    static, dynamic = "compressed-tensors-fp8", "compressed-tensors-fp8_dynamic"

    def activations_of(name):
        arguments = group(json.loads((FIXTURES / name / "config.json").read_text()))["input_activations"]
        return lambda config: group(config).update(input_activations=arguments)

    def calibrate(tensors):
        tensors |= {n.replace("weight_", "input_"): torch.tensor([0.25]) for n in tensors if n.endswith("_scale")}

    cases = [
        (static, activations_of(dynamic), drop("input_scale"), x.abs().amax(1, keepdim=True) / 448),
        (dynamic, activations_of(static), calibrate, 0.25),
    ]
    for name, config, tensors, scale in cases:
        with scaledmm.emulate():
            got = layer(edited(name, tmp_path / name, config, tensors))(x)
        rounded = (x / scale).to(torch.float8_e4m3fn).float() * scale
        assert error(got, rounded @ expected(name)[f"dequantized.{K_PROJ}"].T) < 1e-6


def test_shards(tmp_path):
    name = "compressed-tensors-nvfp4"
    folder = edited(name, tmp_path)
    tensors = load_file(FIXTURES / name / "model.safetensors")
    files = {key: f"model-{index % 3}.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_gives_logits_of(name, folder)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(scaledmm.InputError, match=r"model-1\.safetensors"):
        assemble(folder, None, None)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../model-0.safetensors"}}))
    with pytest.raises(scaledmm.InputError, match="must name a file in the checkpoint's folder"):
        assemble(folder, None, None)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopt_with_either_config_alone(name, tmp_path):
    assert_gives_logits_of(name, edited(name, tmp_path / "beside", lambda config: config.pop("quantization_config")))
    (edited(name, tmp_path / "inside") / "hf_quant_config.json").unlink()
    assert_gives_logits_of(name, tmp_path / "inside")


def test_a_byte_order_mark_and_windows_line_ends(tmp_path):
    for path in edited("modelopt-fp8", tmp_path).glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_gives_logits_of("modelopt-fp8", tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "pattern"),
    [
        ("compressed-tensors-mxfp4", "ignore", r"re:.*\.0\.self_attn\.k_"),
        ("compressed-tensors-mxfp4", "ignore", K_PROJ),
        ("modelopt-nvfp4", "ignore", "model.layers.0.*k_proj*"),
        ("modelopt-nvfp4", "ignore", "0.self_attn.k_proj"),
        ("transformers-fp8_finegrained", "modules_to_not_convert", "model.layers.0.*.k_proj"),
        ("transformers-fp8_finegrained", "modules_to_not_convert", "0.self_attn.k_proj"),
    ],
)
def test_ignore_lists(name, key, pattern, tmp_path):
    weight = expected(name)[f"dequantized.{K_PROJ}"]

    def widen(tensors):
        drop(*(key for key in tensors if key.startswith(K_PROJ)))(tensors)
        tensors[f"{K_PROJ}.weight"] = weight

    folder = edited(name, tmp_path, quantisation(**{key: ["lm_head", pattern]}), widen)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    assert torch.equal(layer(folder)(torch.eye(128)).T, weight)


def test_the_most_specific_of_several_groups_wins(tmp_path):
    base, other = "compressed-tensors-fp8_dynamic", "compressed-tensors-nvfp4a16"
    second = group(json.loads((FIXTURES / other / "config.json").read_text())) | {"targets": ["re:.*k_proj$"]}

    def mix(tensors):
        drop("k_proj.weight")(tensors)
        tensors |= {k: v for k, v in load_file(FIXTURES / other / "model.safetensors").items() if "k_proj" in k}

    folder = edited(base, tmp_path, lambda config: config["quantization_config"]["config_groups"].update(z=second), mix)
    assert error(layer(folder)(torch.eye(128)).T, expected(other)[f"dequantized.{K_PROJ}"]) < 1e-6
    assert layer(folder, "model.layers.0.self_attn.v_proj").weight.dtype == torch.float8_e4m3fn


def weights(**changes):
    return lambda config: group(config)["weights"].update(changes)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("compressed-tensors-fp8", lambda config: config.update(model_type="gpt2"), "gpt2"),
        ("compressed-tensors-fp8", lambda config: config.update(architectures=["MyLlama"]), "MyLlama"),
        ("compressed-tensors-fp8", lambda c: c["rope_parameters"].update(rope_type="dynamic", factor=2.0), "dynamic"),
        ("modelopt-fp8", lambda c: c.update(model_type="mistral", architectures=[], layer_types=FULL), "Ministral"),
        ("compressed-tensors-fp8", quantisation(kv_cache_scheme={"num_bits": 8}), "KV caches"),
        ("compressed-tensors-fp8", quantisation(transform_config={"config_groups": {"r1": {}}}), "rotations"),
        ("compressed-tensors-fp8", quantisation(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        ("compressed-tensors-fp8", quantisation(quant_method="gptq"), "GPTQ"),
        ("compressed-tensors-fp8", quantisation(quant_method="awq"), "AWQ"),
        ("compressed-tensors-fp8", weights(type="int"), "integer"),
        ("compressed-tensors-fp8", weights(symmetric=False), "zero points"),
        ("compressed-tensors-mxfp4", weights(actorder="group"), "GPTQ"),
        ("compressed-tensors-mxfp4", weights(group_size=64), "4-bit by group of 64"),
        ("modelopt-fp8", quantisation(kv_cache_scheme={"num_bits": 8}), "KV caches"),
        ("transformers-fp8_finegrained", quantisation(weight_block_size=[64, 64]), "blocks"),
        ("transformers-fp8_finegrained", quantisation(activation_scheme="static"), "static"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, change, named, tmp_path):
    with pytest.raises(scaledmm.UnsupportedProgramError, match=named):
        scaledmm.from_pretrained(edited(name, tmp_path, change))


@pytest.mark.parametrize(
    ("change", "named"), [({"kv_cache_quant_algo": "INT8"}, "KV"), ({"quant_algo": "W4A8_AWQ"}, "AWQ")]
)
def test_refusals_in_modelopt_s_own_file(change, named, tmp_path):
    edit_json(edited("modelopt-fp8", tmp_path) / "hf_quant_config.json", lambda c: c["quantization"].update(change))
    with pytest.raises(scaledmm.UnsupportedProgramError, match=named):
        scaledmm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({f"{K_PROJ}.k_scale": torch.ones(1)}), f"unused tensors.*{K_PROJ}.k_scale"),
        (drop(f"{K_PROJ}.input_scale"), f"missing the tensor {K_PROJ}.input_scale.*weight, weight_scale"),
        (drop("model.norm.weight"), "missing the tensor model.norm.weight"),
        (drop("lm_head.weight"), "missing the tensor lm_head.weight"),
        (lambda t: t.update({f"{K_PROJ}.weight": torch.ones(64, 128)}), r"is float32 \[64, 128\].*float8_e4m3fn"),
        (lambda t: t.update({f"{K_PROJ}.weight_scale": torch.ones(64, 1)}), r"is float32 \[64, 1\]"),
        (lambda t: t[f"{K_PROJ}.input_scale"].zero_(), "input_scale is 0.0"),
    ],
)
def test_tensors_must_match_the_config(change, message, tmp_path):
    with pytest.raises(scaledmm.InputError, match=message):
        scaledmm.from_pretrained(edited("compressed-tensors-fp8", tmp_path, tensors=change))


def test_no_code_from_a_checkpoint_runs(tmp_path):
    name, mark = "compressed-tensors-fp8", tmp_path / "ran"
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "trust_remote_code": True}
    folder = edited(name, tmp_path, lambda config: config.update(code, _attn_implementation="eager"))
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    assert_gives_logits_of(name, folder)
    assert not mark.exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(scaledmm.InputError, match="pickled weights"):
        scaledmm.from_pretrained(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int4"}, "must be one of fp8"),
        ({"quantize": "fp8"}, "quantised already"),
        ({"dtype": torch.int8}, "must be one of float32"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(scaledmm.InputError, match=message):
        scaledmm.from_pretrained(FIXTURES / "modelopt-fp8", **arguments)


def test_what_is_no_checkpoint(tmp_path):
    for source, message in ((tmp_path, "no config.json"), (tmp_path / "absent", "neither a folder"), (3, "not int")):
        with pytest.raises(scaledmm.InputError, match=message):
            scaledmm.from_pretrained(source)


# Half a step of the element type, over the root of 3, is what rounding costs each quantised operand.
# The search for NVFP4's scales takes a seventh off its weight's share.
@pytest.mark.parametrize(
    ("recipe", "least", "most"),
    [
        ("fp8", 0.03, 0.045),
        ("mxfp8", 0.03, 0.045),
        ("mxfp4", 0.14, 0.18),
        ("nvfp4", 0.115, 0.15),
        ("mxfp4a16", 0.1, 0.125),
        ("nvfp4a16", 0.07, 0.088),
    ],
)
def test_quantize_costs_what_its_format_does(recipe, least, most, tmp_path):
    model = random_model("qwen2", hidden_size=120)
    model.save_pretrained(tmp_path)
    step = assemble(tmp_path, recipe, "float32").filled(lambda tensor: tensor.load())
    x = torch.randn(64, 120) * torch.logspace(-4, 5, 64)[:, None]
    original = model.get_submodule(K_PROJ)
    with scaledmm.emulate():
        got = step.get_submodule(K_PROJ)(x)
    size = x.norm(dim=1, keepdim=True)
    assert least < error((got - original.bias) / size, (original(x) - original.bias) / size) < most
    assert torch.equal(step.lm_head.weight, model.lm_head.weight)
