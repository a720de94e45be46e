"""What users stored in each format version, which every later release must open and run. Never write it again.

`model` holds an MXFP4 and a row-wise FP8 matmul with dynamic rows, beside the reference's exact results and their
bounds. `language_model` is one random Llama layer, or in format 2 a Mistral one with a window, beside
transformers' results. Format 3's `model` is `support.functions.Memory`, beside eager's results. All are
for cpu:x86-64-v3.
"""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scaledmm
from scaledmm.cli.main import main
from scaledmm.runtime.artifact import folder
from scaledmm.targets import cpu

STORED = Path(__file__).parents[2] / "fixtures" / "format_1"
EMITTED = STORED.with_name("emitted_tosa")
RELEASE_0_1 = STORED.with_name("release_0_1")


needs_avx2 = pytest.mark.skipif("avx2" not in cpu.host_features(), reason="needs an x86-64 CPU with AVX2")


@needs_avx2
def test_a_folder_of_format_1_opens_and_runs():
    inputs, expected = (safetensors.torch.load_file(STORED / f"{name}.safetensors") for name in ("inputs", "expected"))
    model = scaledmm.load(STORED / "model", check_weights=True)
    results = model(*(inputs[spec.name] for spec in model._signature.inputs))
    assert len(results) == 2
    for index, result in enumerate(results):
        assert ((result.double() - expected[f"output_{index}"]).abs() <= expected[f"output_{index}.bound"]).all()


@needs_avx2
def test_a_language_model_of_format_1_generates(capsys):
    expected = safetensors.torch.load_file(STORED / "language_model.expected.safetensors")
    logits = scaledmm.load(STORED / "language_model", check_weights=True)(expected["ids"])
    torch.testing.assert_close(logits, expected["logits"])
    assert main(["generate", str(STORED / "language_model"), "--prompt", "w5 w6", "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out.split() == [f"w{token}" for token in expected["ids"][0, -6:].tolist()]


def test_a_saved_fp4_program_loads_and_compiles():
    program = scaledmm.load_program(STORED / "program.pt2")
    expected = safetensors.torch.load_file(STORED / "program.expected.safetensors")
    torch.testing.assert_close(scaledmm.compile(program)(*program.example_inputs[0])[0], expected["output_0"])


@pytest.mark.parametrize("op", ["matmul_t_block_scaled", "matmul_t"])
def test_emitted_tosa_reads_back_with_its_tuned_kernels(op, capsys):
    path, recipes = EMITTED / f"{op}.mlir", ["TensorWise", "RowWise", "MXFP8", "MXFP4", "NVFP4 two-level", "1x128"]
    if op == "matmul_t":
        recipes[4] = "unquantised"  # that op's type cannot carry NVFP4's scales, so they were multiplied in
    assert main(["inspect", str(path), "--json"]) == 0
    calls = json.loads(capsys.readouterr().out)["calls"]
    assert [call["recipe"] for call in calls] == recipes
    assert not any("portable" in call["kernel"] for call in calls)
    expected = safetensors.torch.load_file(EMITTED / "expected.safetensors")
    results = scaledmm.compile(path, threads=1)()
    assert len(results) == len(recipes)
    for index, result in enumerate(results):
        assert ((result.double() - expected[f"output_{index}"]).abs() <= expected[f"output_{index}.bound"]).all()


def test_an_emitted_checkpoint_reads_back_as_a_language_model(tmp_path, capsys):
    stored = STORED.with_name("emitted_state")
    assert main(["compile", str(stored / "llama.mlir"), "-o", str(tmp_path)]) == 0
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["cached_attention"]) == 2
    expected = safetensors.torch.load_file(stored / "expected.safetensors")
    torch.testing.assert_close(scaledmm.load(tmp_path, threads=1)(expected["ids"]), expected["logits"])
    assert main(["generate", str(tmp_path), "--raw", "--prompt", "w5 w6 w7", "--max-new-tokens", "1"]) == 0
    assert capsys.readouterr().out.split() == [f"w{expected['logits'][0, 2].argmax()}"]


@needs_avx2
@pytest.mark.parametrize("format", ["format_2", "format_3"])
def test_a_language_model_decodes_two_rows_together(format):
    stored = STORED.with_name(format)
    ids, logits = map(
        safetensors.torch.load_file(stored / "language_model.expected.safetensors").get, ("ids", "logits")
    )
    llm = scaledmm.load(stored / "language_model", check_weights=True)
    assert torch.equal(llm.generate(ids[:, :-6], 6), ids)
    assert torch.equal(llm.generate(ids[:1, :-6], 6), ids[:1])  # through the form for one token
    torch.testing.assert_close(llm(ids), logits)


@needs_avx2
def test_the_functions_of_format_3_share_their_state():
    stored = STORED.with_name("format_3")
    model = scaledmm.load(stored / "model", check_weights=True)
    eager = safetensors.torch.load_file(stored / "expected.safetensors")
    torch.testing.assert_close(model.functions["encode"](eager["x"]), eager["encoded"])
    torch.testing.assert_close(model.functions["decode"](eager["x"]), (eager["decoded"], eager["memory"]))
    model.functions["clear"]()
    assert model.functions["decode"](eager["x"])[1].eq(1).all()


@needs_avx2
def test_the_embedding_model_and_the_encoder_decoder_of_format_3():
    stored = STORED.with_name("format_3") / "tasks"
    expected = safetensors.torch.load_file(stored / "expected.safetensors")
    embeddings = scaledmm.load(stored / "embedder", check_weights=True).embed(["w5 w9 w20", "w7"])
    torch.testing.assert_close(torch.from_numpy(embeddings), expected["embeddings"])
    model = scaledmm.load(stored / "t5", check_weights=True)
    assert torch.equal(model.generate(expected["sources"], 8), expected["answers"])


@pytest.mark.parametrize(("format", "form"), [("format_1", "main_single"), ("format_2", "decode")])
def test_an_older_folder_is_saved_as_one_function_with_its_form(format, form, tmp_path):
    older = folder.read(STORED.with_name(format) / "language_model")
    older.copy_to(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 3
    assert folder.read(tmp_path).manifest == older.manifest
    assert older.manifest.forms("main") == {"any call": "main", "one token": form}


def eager_results_of_release_0_1():
    return safetensors.torch.load_file(RELEASE_0_1 / "expected.safetensors")


@needs_avx2
def test_a_folder_of_release_0_1_takes_other_sizes_and_keeps_its_state():
    model, eager = scaledmm.load(RELEASE_0_1 / "model", check_weights=True), eager_results_of_release_0_1()
    for call in "model.0", "model.1":
        torch.testing.assert_close(model(eager[f"{call}.ids"]), (eager[f"{call}.y"], eager[f"{call}.total"]))
    with pytest.raises(scaledmm.InputError, match=r"layer 'embedding' .* out of range"):
        model(torch.tensor([0, 12]))


def test_a_saved_mx_program_of_release_0_1_takes_other_batches():
    model, eager = scaledmm.compile(RELEASE_0_1 / "mx_program.pt2", threads=1), eager_results_of_release_0_1()
    for rows in 5, 20:
        torch.testing.assert_close(model(eager[f"mx_program.{rows}.x"]), eager[f"mx_program.{rows}.y"])


def test_a_whole_model_that_release_0_1_emitted_as_tosa_runs():
    model, eager = scaledmm.compile(RELEASE_0_1 / "mlp.tosa.mlir", threads=1), eager_results_of_release_0_1()
    torch.testing.assert_close(model(eager["mlp.x"]), eager["mlp.y"])
