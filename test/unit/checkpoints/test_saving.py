"""`scaledmm quantize` writes what transformers and compressed-tensors read as the same model, and loses nothing."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.architectures import saved_model, tokens
from support.checkpoints import FIXTURES, error, files_of, save_tokenizer

from scaledmm.checkpoints import Choices, compiling
from scaledmm.checkpoints.files import writing
from scaledmm.checkpoints.models import eager
from scaledmm.cli.main import main

IDS = tokens(1, 7)
TEXT = " ".join(f"w{each}" for each in tokens(200).tolist())


def quantize(source, output, recipe, *more):
    return main(["quantize", str(source), "--quantize", recipe, "-o", str(output), *map(str, more)])


def ours(folder, **choices):
    assembly = compiling.assembled(folder, Choices.of(dtype="float32", context=16, **choices))
    return torch.from_numpy(eager.scheduler(assembly).logits(IDS[0].numpy()))


def theirs(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    model.hf_quantizer.compressor.decompress_model(model)  # to bfloat16 if it has blocks, whatever the model's type
    with torch.no_grad():
        return torch.nn.Module.float(model)(IDS).logits[0]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its keys and values are far smaller than its queries, so their global scales differ."""
    model = saved_model("llama", folder := tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight /= 5
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "mxfp4", "mxfp4a16", "nvfp4a16"])
def test_transformers_and_scaledmm_read_the_model_that_quantize_gives(recipe, llama, tmp_path):
    assert quantize(llama, tmp_path, recipe) == 0
    read = ours(tmp_path)
    assert error(read, ours(llama, quantize=recipe)) < 1e-6 and error(read, ours(llama)) > 0.01
    assert error(read, theirs(tmp_path)) < 1e-4


def test_nvfp4_takes_its_weights_and_its_ranges_from_a_calibration(llama, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    assert quantize(llama, tmp_path / "out", "nvfp4", "--calibration", tmp_path / "text") == 0
    read = ours(tmp_path / "out")
    assert error(read, ours(llama, quantize="nvfp4", calibration=[TEXT])) < 1e-4
    assert error(read, theirs(tmp_path / "out")) < 1e-4
    stored = load_file(tmp_path / "out" / "model.safetensors")
    for kind in "weight", "input":  # vLLM uses one of the three for all
        assert len({stored[f"model.layers.1.self_attn.{x}_proj.{kind}_global_scale"].item() for x in "qkv"}) == 1


def test_exceptions_shards_and_the_other_files(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 60_000)
    assert quantize(llama, tmp_path, "nvfp4a16", "--skip", "*.1.mlp.down_proj", "--layer", "*.o_proj=fp8") == 0
    wanted = ours(llama, quantize="nvfp4a16", skip=["*.1.mlp.down_proj"], layers={"*.o_proj": "fp8"})
    assert error(ours(tmp_path), wanted) < 1e-6 and error(theirs(tmp_path), wanted) < 1e-4
    written, given = files_of(tmp_path), files_of(llama)
    assert sum(name.endswith(".safetensors") for name in written) > 2
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json":
        assert written[name] == given[name]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_moe_text", "deepseek_v3", "qwen3_moe", "minimax_m2"])
@pytest.mark.always("qwen3_5_moe")
def test_experts_whether_they_were_stacked_or_not(kind, tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    model = saved_model(kind, source, **{"linear_value_head_dim": 32} if "3_5" in kind else {})
    if "3_5" in kind:
        save_file({name: x.clone() for name, x in model.state_dict().items()}, source / "model.safetensors")
    assert quantize(source, output, "mxfp4a16") == 0
    wanted = ours(source, quantize="mxfp4a16")
    assert error(ours(output), wanted) < 1e-5 and error(theirs(output), wanted) < 1e-4


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    saved_model("mixtral", folder := tmp_path_factory.mktemp("mixtral"), num_hidden_layers=1)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "skip", "is_read"),
    [
        ("fp8", "*.o_proj", True),
        ("fp8", "*.experts", True),
        ("mxfp8", "*.experts", True),
        ("mxfp8", "*.o_proj", False),
        ("nvfp4a16", "*.o_proj", False),
        ("mxfp4a16", "*.experts", False),
    ],
)
@pytest.mark.always("nvfp4a16")
def test_a_warning_comes_just_where_transformers_fails_on_experts(recipe, skip, is_read, mixtral, tmp_path, capsys):
    assert quantize(mixtral, tmp_path, recipe, "--skip", skip) == 0
    assert ("warning: transformers 5.27" in capsys.readouterr().err) != is_read
    read = ours(tmp_path)
    assert error(read, ours(mixtral, quantize=recipe, skip=[skip])) < 1e-5
    try:
        distance = error(theirs(tmp_path), read)
    except RuntimeError:
        distance = math.inf
    assert distance < 0.1 if is_read else distance > 0.5  # it never rounds an expert's activations


@pytest.mark.exhaustive
def test_nvfp4_experts_share_the_range_of_those_that_saw_a_token(mixtral, tmp_path):
    (tmp_path / "text").write_text("w5")
    assert quantize(mixtral, tmp_path / "out", "nvfp4", "--calibration", tmp_path / "text") == 0
    stored = load_file(tmp_path / "out" / "model.safetensors")
    (inverse,) = {x.item() for name, x in stored.items() if name.endswith("w1.input_global_scale")}
    assert 6 * 448 / 2 / 10 < inverse < 6 * 448 / 2  # a norm's largest output is between 1 and 10


@pytest.mark.exhaustive
def test_experts_that_are_exceptions_are_named_by_a_pattern_a_layer(tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    saved_model("mixtral", source, num_hidden_layers=3)
    assert quantize(source, output, "fp8", "--skip", "*.0.mlp.experts", "--layer", "*.1.mlp.experts=mxfp4a16") == 0
    wanted = ours(source, quantize="fp8", skip=["*.0.mlp.experts"], layers={"*.1.mlp.experts": "mxfp4a16"})
    assert error(ours(output), wanted) < 1e-5
    assert "experts.4" not in (output / "config.json").read_text()


@pytest.mark.exhaustive
def test_a_tower_for_images_stays_as_it_is(tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    text = saved_model("gemma3_text", tmp_path / "text", head_dim=16, num_hidden_layers=2).config
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source)
    assert quantize(source, output, "nvfp4a16") == 0
    assert error(theirs(output, transformers.Gemma3ForConditionalGeneration), ours(source, quantize="nvfp4a16")) < 1e-4
    given, written = (load_file(folder / "model.safetensors") for folder in (source, output))
    tower = [name for name in given if "vision_tower" in name]
    assert tower and all(torch.equal(given[name], written[name]) for name in tower)


def test_a_bfloat16_checkpoint_runs_in_transformers_as_it_is_loaded(tmp_path):
    saved_model("qwen3", tmp_path / "source", torch.bfloat16, num_hidden_layers=1)
    assert quantize(tmp_path / "source", tmp_path / "out", "nvfp4a16") == 0
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits[0]
    assert error(logits, ours(tmp_path / "out")) < 0.02 < 0.1 < error(logits, ours(tmp_path / "source"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nvfp4a8"], "no nvfp4a8; write nvfp4a16, whose weights are alike, and load it with --activations int8"),
        (["fp8", "--layer", "*.o_proj=mxfp4a8"], "no mxfp4a8; write mxfp4a16"),
        (["mxint8a8"], "no mxint8a8; it has fp8, mxfp8, mxfp4, nvfp4, mxfp4a16 and nvfp4a16"),
        (["nvfp4"], "add --calibration self, or write nvfp4a16"),
        (["fp8", "--layer", "lm_head=fp8"], "cannot tie a quantised lm_head"),
    ],
)
def test_what_the_format_lacks_is_refused(arguments, message, llama, tmp_path, capsys):
    assert quantize(llama, tmp_path / "out", *arguments) == 3
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "settings", "cure"), [("gpt_oss", {}, "*.experts"), ("llama", {"intermediate_size": 40}, "*.down_proj")]
)
@pytest.mark.exhaustive
def test_a_layer_that_cannot_be_stored_is_refused_with_a_cure_that_works(kind, settings, cure, tmp_path, capsys):
    source, output = tmp_path / "source", tmp_path / "out"
    saved_model(kind, source, **settings | {"head_dim": 16})
    assert quantize(source, output, "mxfp4a16") == 3 and f"--skip '{cure}'" in capsys.readouterr().err
    assert quantize(source, output, "mxfp4a16", "--skip", cure) == 0
    assert error(theirs(output), ours(output)) < 1e-4


def test_no_file_is_replaced_and_no_half_is_left(llama, tmp_path, capsys):
    before = files_of(llama)
    for output in llama, llama / "config.json":
        assert quantize(llama, output, "fp8") == 2 and "choose a new folder" in capsys.readouterr().err
    assert files_of(llama) == before
    assert quantize(FIXTURES / "modelopt-fp8", tmp_path / "out", "fp8") == 2
    assert "quantised already" in capsys.readouterr().err

    model = saved_model("llama", tmp_path / "broken")
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "broken")
    assert quantize(tmp_path / "broken", tmp_path / "out", "fp8") == 2 and "holds a NaN" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_file_that_appears_meanwhile_is_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_write_shard", lambda *_: (tmp_path / "config.json").write_text("mine"))
    assert quantize(llama, tmp_path, "fp8") == 2 and files_of(tmp_path) == {"config.json": b"mine"}
