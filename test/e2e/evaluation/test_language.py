"""`evaluate` on language models, against figures that are worked out here from transformers' and our logits."""

import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.checkpoints import FIXTURES, NAMES, edit_json, random_model, save_tokenizer

import scaledmm
from scaledmm.cli.main import main
from scaledmm.evaluation import ranking
from scaledmm.evaluation.subjects import Subject

IDS = torch.randint(2, 100, (1024,), generator=torch.Generator().manual_seed(0))
TEXT = "\n".join(" ".join(f"w{token}" for token in line) for line in IDS.view(-1, 8).tolist())
PLANTED = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def original():
    """One input of a layer is never active, and has huge weights. Those cost their blocks' others all precision."""
    model = random_model("llama", num_hidden_layers=1)
    model.get_submodule("model.layers.0.mlp.up_proj").weight[5] = 0
    model.get_submodule(PLANTED).weight[:, 5] = 30
    return model


@pytest.fixture(scope="module")
def checkpoint(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    original.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def compiled(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled") / "model"
    scaledmm.from_pretrained(checkpoint, quantize="mxfp4a8", context=64).save(folder)
    return folder


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["evaluate", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return (status, err) if status else json.loads(out)

    return run


def mean_kl(got, wanted):
    got, wanted = (x[:, :-1].flatten(0, 1).double().log_softmax(1) for x in (got, wanted))
    return F.kl_div(got, wanted, log_target=True, reduction="batchmean").item()


def test_the_figures_of_a_text_however_it_is_saved(original, checkpoint, compiled, command, tmp_path):
    ids = IDS.view(8, 128)[:, :64]  # eight windows of the context, evenly spread
    got, wanted = scaledmm.load(compiled)(ids), original(ids).logits
    perplexities = [F.cross_entropy(x[:, :-1].mT, ids[:, 1:]).exp().item() for x in (got, wanted)]
    agreement = (got.argmax(2) == wanted.argmax(2))[:, :-1].double().mean().item()
    assert agreement < 0.99

    file = tmp_path / "text.txt"
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"):
        file.write_text(TEXT + "\n", encoding, newline=newline)
        report = command(compiled, "--against", checkpoint, "--text", file)
        figures = [report[key] for key in ("kl", "perplexity", "original_perplexity", "agreement", "tokens")]
        assert figures == pytest.approx([mean_kl(got, wanted), *perplexities, agreement, 8 * 63], rel=1e-4)
    for encoding, text, cause in ("utf-16", TEXT, "UTF-8"), ("utf-16-le", TEXT, "UTF-8"), ("utf-8-sig", " \n", "empty"):
        file.write_text(text, encoding)
        status, message = command(compiled, "--against", checkpoint, "--text", file)
        assert status == 2 and str(file) in message and cause in message


def test_the_original_is_at_no_distance_from_itself_and_stays_as_it_was(original, checkpoint):
    original.train()
    report = scaledmm.evaluate(original, checkpoint, windows=1, window=40)
    assert original.training
    original.eval()
    assert (report.kl, report.agreement, report.tokens) == (pytest.approx(0, abs=1e-6), 1, 39)


def test_bad_requests_name_their_cause(checkpoint, compiled, command, tmp_path):
    random_model("llama", vocab_size=120).save_pretrained(larger := tmp_path / "larger")
    save_tokenizer(larger)
    swapped = shutil.copytree(checkpoint, tmp_path / "swapped")
    edit_json(swapped / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(w0=2, w2=0))
    deeper = shutil.copytree(checkpoint, tmp_path / "deeper")
    edit_json(deeper / "config.json", lambda config: config.update(num_hidden_layers=2))
    save_tokenizer(quantised := shutil.copytree(FIXTURES / NAMES[0], tmp_path / "quantised"))
    cases = {
        "has 100 tokens, and the original 120": ["--against", larger],
        "tokenizers give the text other ids": ["--against", swapped],
        "lacks model.layers.1.": ["--against", deeper],
        "is quantised": ["--against", quantised],
        "is a compiled model": ["--against", compiled],
        "context of 64 tokens is too short": ["--against", checkpoint, "--window", 65],
        "windows is 0": ["--against", checkpoint, "--windows", 0],
        "give the checkpoint with its options": ["--against", checkpoint, "--layers"],
        "give --against": [],
    }
    for cause, arguments in cases.items():
        status, message = command(compiled, *arguments)
        assert status == 2 and cause in message, message


def true_harms(original, quantised, names, ids):
    """Each layer is put into the original by itself."""
    wanted, harms = original(ids).logits, {}
    for name in names:
        mixed = copy.deepcopy(original)
        for each in [name, "model.embed_tokens"] if name == "lm_head" else [name]:
            mixed.set_submodule(each, quantised.get_submodule(each))
        harms[name] = mean_kl(mixed(ids).logits, wanted)
    return harms


@pytest.mark.usefixtures("compiled")
def test_the_ranking_is_near_each_layer_s_true_harm(original, checkpoint, command, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    report = command(checkpoint, "--quantize", "mxfp4a8", "--context", 64, "--text", text, "--layers")
    harms = {layer["name"]: layer["harm"] for layer in report["layers"]}
    quantised = Subject(checkpoint, {"quantize": "mxfp4a8"}, ranked=True).quantised_module()
    assert len(harms) == 7 and next(iter(harms)) == PLANTED
    assert harms == pytest.approx(true_harms(original, quantised, harms, IDS.view(16, 64)), rel=0.35)


def test_a_layer_s_experts_are_ranked_as_one_and_so_are_tied_layers(tmp_path):
    """Every token goes to both experts, since the estimate cannot see a router choose otherwise."""
    original = random_model("mixtral", num_hidden_layers=1, num_local_experts=2, tie_word_embeddings=True)
    original.save_pretrained(tmp_path)
    quantised = Subject(tmp_path, {"quantize": "nvfp4a8", "head": "int8"}, ranked=True).quantised_module()
    ids = IDS.view(16, 64)
    layers = ranking.by_estimate(ranking.pairs(quantised, original), lambda x: original(x).logits[:, :-1], ids.split(4))
    harms = {layer.name: layer.harm for layer in layers}
    assert len(harms) == 6 and {"model.layers.0.mlp.experts", "lm_head"} <= harms.keys()
    assert harms == pytest.approx(true_harms(original, quantised, harms, ids), rel=0.35)


def test_layers_are_found_in_an_original_that_has_a_tower_for_images(tmp_path):
    text = random_model("gemma3_text", head_dim=16, num_hidden_layers=1).config
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=tower)
    (original := transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    quantised = Subject(tmp_path, {"quantize": "fp8"}, ranked=True).quantised_module()
    found = {pair.name: pair.modules[0][0] for pair in ranking.pairs(quantised, original)}
    assert len(found) == 7 and found[PLANTED] is original.model.language_model.layers[0].mlp.down_proj


def test_options_may_be_arrays_and_generators(checkpoint):
    options = {"quantize": "fp8", "calibration": IDS[None, :16].numpy(), "skip": iter(["*.self_attn"])}
    subject = Subject(checkpoint, options, ranked=True)
    for _ in "compiling", "ranking":
        assert subject.quantised_module().model.layers[0].self_attn.q_proj.scales is None


def test_bytes_are_not_taken_for_token_ids(original):
    with pytest.raises(scaledmm.InputError, match="it must be a string"):
        scaledmm.evaluate(original, original, text=b"12 34")


@pytest.mark.parametrize("name", ["model.mlir", "model.tosa"])
def test_a_file_of_tosa_may_be_a_language_model(name, checkpoint, compiled, monkeypatch):
    monkeypatch.setattr("scaledmm.api.compile", lambda _: scaledmm.load(compiled))
    assert scaledmm.evaluate(name, checkpoint, text=IDS, windows=1).tokens == 63
