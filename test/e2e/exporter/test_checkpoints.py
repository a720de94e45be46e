"""A checkpoint as TOSA, with its cache: it decodes in Arm's reference model, and generates when it is read back."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import checkpoints, tosa_tools

import scaledmm
from scaledmm.cli.main import main

PROMPT = torch.tensor([[5, 81, 17, 3, 44, 9, 60]])
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


def emit(source, output, *options):
    return main(["compile", str(source), "--emit", "tosa", "-o", str(output), *options])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the checkpoint, and its TOSA with the weights beside it."""
    path = tmp_path_factory.mktemp("tosa")
    checkpoints.random_model("llama", tie_word_embeddings=True).save_pretrained(path / "llama")
    checkpoints.save_tokenizer(path / "llama")
    options = "--quantize", "mxfp8", "--context", "24", "--rows", "2", "--prefill", "3", "--external-weights"
    assert emit(path / "llama", path / "llama.mlir", *options) == 0
    return path


def test_it_decodes_in_arm_s_model(folder, tmp_path):
    tosa_tools.validate((folder / "llama.mlir").read_text())
    texts = {}
    for name in "prefill", "decode":
        assert emit(folder / "llama.mlir", tmp_path / "one.mlir", "--function", name, "--external-weights") == 0
        texts[name] = (tmp_path / "one.mlir").read_text() + (tmp_path / "one.resources").read_text()
    wanted = checkpoints.eager_logits(folder / "llama", PROMPT, "mxfp8")[0]
    for name, start, stop in [("prefill", 0, 3), *(("decode", at, at + 1) for at in range(3, 7))]:
        places = np.arange(start, stop), np.ones(stop - start, np.int64), np.array([stop - start - 1])
        (raw,) = tosa_tools.run_reference_model(texts[name], [PROMPT[0, start:stop].numpy(), *places], 1, tmp_path)
        assert checkpoints.error(raw.view(np.float32), wanted[stop - 1]) < 1e-5


def test_it_generates_when_it_is_read_back(folder, tmp_path, capsys):
    model = scaledmm.compile(folder / "llama.mlir", threads=1)
    texts = model.generate(torch.cat([PROMPT, PROMPT.flip(1)]), max_new_tokens=8)
    wanted = checkpoints.eager_logits(folder / "llama", texts, "mxfp8")
    assert torch.equal(texts[:, 7:], wanted[:, 6:-1].argmax(2))
    assert checkpoints.error(model(texts), wanted) < 1e-5
    model.save(tmp_path / "model")
    assert main(["generate", str(tmp_path / "model"), "--raw", "--prompt", "w5 w81 w17 w3 w44 w9 w60"]) == 0
    assert capsys.readouterr().out.split()[:8] == [f"w{token}" for token in texts[0, 7:].tolist()]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90", "rocm:gfx950"])
def test_each_op_gets_its_tuned_kernel_back(folder, target, capsys):
    assert main(["inspect", str(folder / "llama.mlir"), "--json", "--target", target]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["cached_attention"]) == 4
    assert sum(call["recipe"] == "MXFP8" for call in report["calls"]) == 28
    assert not [call for call in report["calls"] + report["cached_attention"] if "portable" in call["kernel"]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950"])
def test_it_compiles_for_gpus(folder, target, tmp_path):
    assert main(["compile", str(folder / "llama.mlir"), "--target", target, "-o", str(tmp_path / "model")]) == 0
    assert (tmp_path / "model" / "tokenizer.json").is_file()


def test_the_weights_stand_once_and_outside(folder, tmp_path):
    text, resources = (folder / "llama.mlir").read_text(), (folder / "llama.resources").read_text()
    assert "dialect_resources" not in text
    assert resources.count("q_proj.weight") == 2 and resources.count("embed_tokens") + resources.count("lm_head") == 1
    assert emit(folder / "llama.mlir", tmp_path / "joined.mlir") == 0
    assert (tmp_path / "joined.mlir").read_text().endswith(resources)


def test_faults_of_the_file_of_weights(folder, tmp_path, capsys):
    source, beside = shutil.copy(folder / "llama.mlir", tmp_path), tmp_path / "llama.resources"
    for contents, cause in (None, "put the .resources file"), (-5000, "is cut short"):
        if contents:
            beside.write_bytes((folder / "llama.resources").read_bytes()[:contents])
        assert main(["compile", source, "-o", str(tmp_path / "model")]) == 2
        assert cause in capsys.readouterr().err
    beside.write_text("my notes")
    assert emit(folder / "llama", tmp_path / "llama.mlir", "--external-weights") == 2
    assert "is kept" in capsys.readouterr().err and beside.read_text() == "my notes"


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--prefill", "0"), "from 1 to 512"), (("--function", "main"), "name one of prefill, decode")],
)
def test_bad_options(folder, options, cause, capsys):
    assert emit(folder / "llama", folder / "other.mlir", *options) == 2
    assert cause in capsys.readouterr().err


def test_a_serialised_function_keeps_its_variables_and_its_kernels(folder, tmp_path, capsys):
    assert emit(folder / "llama", tmp_path / "whole.tosa") == 2
    assert "give --function" in capsys.readouterr().err
    assert emit(folder / "llama.mlir", tmp_path / "decode.tosa", "--function", "decode") == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "decode.tosa"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["cached_attention"]) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 2.0}),
        ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 8, "rope_parameters": LONG_ROPE}),
    ],
)
def test_other_families_read_back_as_transformers_computes_them(kind, settings, tmp_path):
    original = checkpoints.random_model(kind, **settings)
    original.save_pretrained(tmp_path / kind)
    assert emit(tmp_path / kind, tmp_path / "model.mlir", "--context", "32", "--prefill", "4") == 0
    model = scaledmm.compile(tmp_path / "model.mlir", threads=1)
    for ids in PROMPT, PROMPT.repeat(1, 2):
        wanted = original(ids).logits
        assert checkpoints.error(model(ids), wanted) < 1e-5
        assert model.generate(ids.flip(1), 1)[0, -1] == original(ids.flip(1)).logits[0, -1].argmax()


@pytest.mark.exhaustive
def test_experts_are_refused_by_name(tmp_path, capsys):
    checkpoints.random_model("mixtral", num_hidden_layers=1, num_local_experts=4).save_pretrained(tmp_path / "moe")
    assert emit(tmp_path / "moe", tmp_path / "model.mlir", "--context", "32") == 3
    assert "scaledmm.experts has no TOSA" in capsys.readouterr().err
