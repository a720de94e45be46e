"""int8 activations and the int8 head are used only when asked for, and cost about what 8 bits should."""

import pytest
import torch
from safetensors.torch import save_file
from support.architectures import BY_NAME, saved_model, tokens, tool_s_logits
from support.checkpoints import FIXTURES, error, in_eager

import scaledmm
from scaledmm.checkpoints import Choices
from scaledmm.checkpoints.models.assembly import assemble
from scaledmm.cli.main import main


@pytest.mark.parametrize("folder", [FIXTURES / "compressed-tensors-nvfp4a16", BY_NAME["openai-gpt_oss-mxfp4"]])
def test_stored_weights_with_int8_activations_are_near_the_tool_s_unquantised_ones(folder):
    ids, wanted = tool_s_logits(folder)
    assert 1e-4 < error(in_eager(folder, activations="int8").logits(ids.numpy()), wanted) < 0.04


@pytest.mark.parametrize(
    "name", ["modelopt-nvfp4", "compressed-tensors-nvfp4", "quark-llama-mxfp4", "modelopt-llama-mixed"]
)
def test_int8_takes_the_place_of_4_bit_activations_only(name):
    own, int8 = (assemble(FIXTURES / name, None, None, activations=given).step for given in (None, "int8"))
    pairs = [pair for pair in zip(own.modules(), int8.modules(), strict=True) if getattr(pair[0], "rule", None)]
    assert pairs and all(new.rule == ("scaledmm.int8_block" if "fp4" in old.rule else old.rule) for old, new in pairs)


@pytest.mark.parametrize(("kind", "weights"), [("llama", "nvfp4"), ("llama", "mxfp4"), ("mixtral", "nvfp4")])
def test_quantize_with_int8_activations_is_near_the_weights_alone(kind, weights, tmp_path):
    saved_model(kind, tmp_path)
    ids = tokens(1, 6)[0].numpy()
    int8, unquantised = (in_eager(tmp_path, weights + suffix).logits(ids) for suffix in ("a8", "a16"))
    assert 1e-4 < error(int8, torch.from_numpy(unquantised)) < 0.04


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("stored", ["once", "twice", "unequal"])
def test_the_head_is_rounded_by_rows_and_a_tied_embedding_with_it(kind, stored, tmp_path):
    model, ids = saved_model(kind, tmp_path, tie_word_embeddings=True), tokens(1, 6)
    if stored != "once":
        model.lm_head.weight = model.lm_head.weight if stored == "twice" else torch.nn.Parameter(-model.lm_head.weight)
        save_file({key: x.clone() for key, x in model.state_dict().items()}, tmp_path / "model.safetensors")
    weight = model.lm_head.weight.detach()
    steps = weight.abs().amax(1, keepdim=True) / 127
    weight.copy_((weight / steps).round() * steps)
    assert error(in_eager(tmp_path, head="int8").logits(ids[0].numpy()), model(ids).logits[0]) < 2e-5


@pytest.mark.parametrize(("recipe", "rule"), [("mxint8a8", "scaledmm.int8_block"), ("nvfp4a16", None), ("fp8", None)])
def test_the_head_takes_int8_activations_where_the_other_linears_do(recipe, rule, tmp_path):
    saved_model("llama", tmp_path)
    assert assemble(tmp_path, recipe, "float32", head="int8").step.lm_head.rule == rule


def test_the_options_are_refused_where_they_would_do_nothing(tmp_path, capsys):
    assert Choices.of(activations="INT8", head=torch.int8) == Choices(activations="int8", head="int8")
    with pytest.raises(scaledmm.InputError, match="head is 'fp8'; it must be 'int8'"):
        scaledmm.from_pretrained(FIXTURES / "modelopt-nvfp4", head="fp8")
    assert main(["inspect", str(FIXTURES / "modelopt-fp8"), "--activations", "int8"]) == 2
    assert "only to stored 4-bit weights" in capsys.readouterr().err


def test_inspect_shows_both(capsys):
    assert main(["inspect", str(BY_NAME["openai-gpt_oss-mxfp4"]), "--activations", "int8", "--head", "int8"]) == 0
    shown = capsys.readouterr().out
    assert "int8/MXFP4" in shown and "int8 weight-only" in shown and "no tuned kernel" not in shown
