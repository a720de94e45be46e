"""Compiled embedding models and classifiers, against transformers on each text alone."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.checkpoints import error
from support.text_models import PAIRS, TEXTS, add_modules, alone, assert_close, random_model, save

import scaledmm
from scaledmm.cli.main import main

CLASSIFIER = "AutoModelForSequenceClassification"
LAST_BITS = 2e-7  # one activation that is rounded the other way would give 1e-4


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its checkpoint, its folder in mxint8a8, and the original's embeddings of TEXTS."""
    folder, model = tmp_path_factory.mktemp("embedder"), random_model("bert")
    checkpoint = add_modules(save(folder / "checkpoint", model), ("Pooling", {}), ("Normalize", None))
    assert main(["compile", str(checkpoint), "--quantize", "mxint8a8", "-o", str(folder / "compiled")]) == 0
    wanted = torch.stack([F.normalize(states.mean(0), dim=0) for states in alone(model, checkpoint, TEXTS)])
    return checkpoint, folder / "compiled", wanted


def test_a_quantised_embedding_is_near_the_original_and_the_same_in_any_batch_and_thread(embedder):
    model = scaledmm.load(embedder[1], threads=1)
    together = model.embed(TEXTS)
    assert 1e-4 < (torch.from_numpy(together) - embedder[2]).abs().max() < 2e-2
    with ThreadPoolExecutor(3) as pool:
        assert_close(np.concatenate(list(pool.map(model.embed, ([text] for text in TEXTS)))), together, LAST_BITS)
    assert_close(model.embed(TEXTS * 30)[-len(TEXTS) :], together, LAST_BITS)


def test_the_embed_command_reads_lines_as_windows_saves_them_and_needs_no_torch(embedder, tmp_path):
    (file := tmp_path / "texts.txt").write_bytes(("\ufeff" + "\r\n".join(TEXTS)).encode())
    program = "import sys; sys.modules['torch'] = None; from scaledmm.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", program, "embed", embedder[1], file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    wanted = scaledmm.load(embedder[1]).embed(TEXTS)
    assert np.array_equal(np.float32([json.loads(line) for line in done.stdout.splitlines()]), wanted)
    assert main(["embed", str(embedder[1]), "-o", str(tmp_path / "out.npy"), str(file)]) == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), wanted)


def test_evaluate_gives_the_distance_of_the_embeddings(embedder, tmp_path, capsys):
    checkpoint, compiled, wanted = embedder
    got, file = torch.from_numpy(scaledmm.load(compiled).embed(TEXTS)), tmp_path / "texts.txt"
    report = scaledmm.evaluate(compiled, checkpoint, TEXTS)
    assert report.distance == pytest.approx(error(got, wanted), 1e-3)
    assert report.outputs[1].distance == pytest.approx(max(map(error, got, wanted)), 1e-3)
    file.write_text("\n".join(TEXTS[:3]))
    assert main(["evaluate", str(compiled), "--against", str(checkpoint), "--text", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["distance"] == pytest.approx(error(got[:3], wanted[:3]), 1e-3)


@pytest.mark.exhaustive
def test_evaluate_ranks_the_layers(embedder):
    report = scaledmm.evaluate(*[embedder[0]] * 2, quantize="mxint8a8", layers={"*.value": "mxfp4"}, rank=True)
    assert (len(report.layers), report.layers[0].name) == (6, "encoder.layer.0.attention.self.value")


def test_a_command_for_another_task_or_a_file_in_another_encoding_is_refused(embedder, tmp_path, capsys):
    (file := tmp_path / "texts.txt").write_bytes("w5".encode("utf-16-le"))
    assert main(["embed", str(embedder[1]), str(file)]) == 2
    assert "not UTF-8" in capsys.readouterr().err
    assert main(["classify", str(embedder[1]), str(file)]) == 2
    assert "not compiled for classification" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["bench"], ["compile", "--emit", "tosa", "-o", "x.mlir"]])
def test_the_commands_for_any_source_take_an_embedding_model(embedder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*command, str(embedder[0]), "--quantize", "mxint8a8"]) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bart", "deberta-v2", "gemma3_text", "gpt2", "modernbert", "roberta", "t5"])
def test_a_classifier_of_each_family(kind, tmp_path):
    model = random_model(kind, CLASSIFIER, num_labels=3)
    compiled = scaledmm.from_pretrained(save(tmp_path, model))
    wanted = alone(model, tmp_path, [*TEXTS, *PAIRS])
    assert_close(compiled.classify([*TEXTS, *PAIRS]), wanted)
    assert_close(compiled.classify(TEXTS[:1]), wanted[:1])
