"""What a checkpoint's files say about embedding and classifying. The models run in eager."""

import io
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from support.checkpoints import edit_json
from support.text_models import (
    FAMILIES,
    LONGEST,
    PAIRS,
    TEXTS,
    add_modules,
    alone,
    assert_close,
    in_eager,
    random_model,
    save,
    write,
)

import scaledmm
from scaledmm import InputError, UnsupportedProgramError
from scaledmm.checkpoints import Choices, catalogue
from scaledmm.checkpoints.files.fingerprints import fingerprint
from scaledmm.cli.main import main
from scaledmm.cli.text import lines
from scaledmm.runtime.texts import batches

CLASSIFIER = "AutoModelForSequenceClassification"
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.amax(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: torch.arange(1.0, len(x) + 1) @ x / sum(range(len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


@pytest.fixture(scope="module")
def bert():
    return random_model("bert")


@pytest.fixture(scope="module")
def embedder(bert, tmp_path_factory):
    return in_eager(save(tmp_path_factory.mktemp("bert"), bert), "embedding")


@pytest.mark.always("fnet", "t5")
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_bare_model_of_each_family_gives_the_mean_of_its_states(kind, tmp_path):
    model = random_model(kind)
    wanted = [states.mean(0) for states in alone(model, save(tmp_path, model), TEXTS)]
    assert catalogue.task_of(tmp_path, Choices()) is catalogue.TASKS["embedding"]
    assert_close(in_eager(tmp_path, "embedding").embed(TEXTS), wanted)


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_the_heads_that_transformers_cannot_batch_or_export(kind, tmp_path):
    model = random_model(kind, CLASSIFIER)
    wanted = alone(model, save(tmp_path, model), [*TEXTS, *PAIRS])
    assert_close(in_eager(tmp_path, "classification").classify([*TEXTS, *PAIRS]), wanted)


def test_a_causal_model_embeds_by_its_last_token_if_it_is_asked_to(tmp_path):
    model = random_model("qwen3", "AutoModelForCausalLM")
    wanted = [states[-1] for states in alone(model.model, save(tmp_path, model), TEXTS)]
    assert catalogue.task_of(tmp_path, Choices()) is catalogue.TASKS["generation"]
    assert catalogue.task_of(tmp_path, Choices.of(task="Feature-Extraction")) is catalogue.TASKS["embedding"]
    assert_close(in_eager(tmp_path, "embedding").embed(TEXTS), wanted)


def test_every_pooling_in_the_order_given(bert, tmp_path):
    add_modules(save(tmp_path, bert), ("Pooling", {"pooling_mode": list(POOLINGS)[::-1]}))
    wanted = [torch.cat([pool(x) for pool in reversed(POOLINGS.values())]) for x in alone(bert, tmp_path, TEXTS)]
    assert_close(in_eager(tmp_path, "embedding").embed(TEXTS), wanted)


def test_the_first_layout_with_its_flags_its_length_its_lowering_and_dense_modules(bert, tmp_path):
    inner = save(tmp_path / "0_Transformer", bert)
    write(inner / "sentence_roberta_config.json", {"max_seq_length": 9, "do_lower_case": True})
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    dense = {"in_features": 128, "out_features": 16, "activation_function": "torch.nn.modules.activation.Tanh"}
    add_modules(tmp_path, ("Pooling", flags), ("Dense", dense), ("Normalize", None), first=inner.name)
    write(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 12})
    weight, bias, before = torch.randn(16, 128) / 20, torch.randn(16), fingerprint(tmp_path)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    assert fingerprint(tmp_path) != before
    states = alone(bert, inner, [text.lower() for text in TEXTS], max_length=9)
    wanted = [F.normalize((weight @ torch.cat([x[0], x.mean(0)]) + bias).tanh(), dim=0)[:12] for x in states]
    assert_close(in_eager(tmp_path, "embedding").embed(TEXTS), wanted)


@pytest.mark.parametrize("included", [True, False])
def test_prompts(bert, included, tmp_path):
    add_modules(save(tmp_path, bert), ("Pooling", {"pooling_mode": ["cls", "mean"], "include_prompt": included}))
    prompts = {"query": "w40 w41 ", "passage": "w42 "}
    write(tmp_path / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "passage"})
    model = in_eager(tmp_path, "embedding")
    for options, prompt in ({}, "w42 "), ({"prompt_name": "query"}, "w40 w41 "), ({"prompt": ""}, ""):
        skipped = 0 if included or not prompt else 1 + len(prompt.split())
        states = alone(bert, tmp_path, [prompt + text for text in TEXTS])
        assert_close(model.embed(TEXTS, **options), [torch.cat([x[skipped], x[skipped:].mean(0)]) for x in states])
    with pytest.raises(InputError, match="no prompt 'document'; name one of query, passage"):
        model.embed(TEXTS, prompt_name="document")


def test_a_text_is_cut_on_the_tokenizer_s_side_and_never_past_the_table_of_positions(tmp_path):
    model = random_model("roberta")
    save(tmp_path, model, model_max_length=10**30, truncation_side="left")
    embedder = in_eager(tmp_path, "embedding")
    assert (embedder.max_length, embedder.count_tokens(TEXTS)) == (62, [5, 3, 42, 2, 7, 112])
    assert_close(embedder.embed(TEXTS), [x.mean(0) for x in alone(model, tmp_path, TEXTS, max_length=62)])
    assert in_eager(tmp_path, "embedding", context=20).max_length == 20
    with pytest.raises(InputError, match="past the model's own 62"):
        in_eager(tmp_path, "embedding", context=63)


def test_token_ids_stand_for_a_text(embedder):
    assert np.array_equal(embedder.embed([[0, 5, 9, 20, 2], "w7"]), embedder.embed(iter(TEXTS[:2])))
    assert np.array_equal(embedder.embed(np.array([[0, 7, 2]])), embedder.embed(np.array(["w7"])))
    assert embedder.embed([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("w5", "must be a list"),
        ({"w5"}, "must be a list"),
        (["w5", None], "input 1 is None"),
        ([b"w5"], "input 0 is b'w5'"),
        ([[]], r"input 0 is \[\]"),
        ([("a", "b", "c")], "a pair of texts"),
        (["\udc80"], "not valid Unicode"),
        ([[0, 64]], "token 64, outside the vocabulary of 64"),
        ([[-1]], "token -1"),
        (TEXTS, f"input 5 has 112 tokens, past the model's {LONGEST}"),
    ],
)
def test_bad_inputs(embedder, inputs, message):
    with pytest.raises(InputError, match=message):
        embedder.embed(inputs, truncate=False)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        ({"num_labels": 3}, lambda logits: logits.softmax(0)),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
    ],
)
def test_scores_have_the_activation_of_the_model_s_library(settings, activation, tmp_path):
    model = random_model("bert", CLASSIFIER, **settings)
    wanted = list(map(activation, alone(model, save(tmp_path, model), PAIRS)))
    classifier = in_eager(tmp_path, "classification")
    assert_close(classifier.scores(PAIRS), wanted)
    with pytest.raises(InputError, match="one input or two"):
        classifier.classify(PAIRS[0])


def test_the_classify_command_reads_pairs_and_prints_labels(tmp_path, monkeypatch, capsys):
    model = random_model("bert", CLASSIFIER, id2label={0: "no", 1: "yes", 2: "perhaps"})
    wanted = alone(model, save(tmp_path, model), [PAIRS[0], "w7"])
    monkeypatch.setattr(lines, "model", lambda _, task: in_eager(tmp_path, task))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\t".join(PAIRS[0]).encode() + b"\r\nw7")))
    capsys.readouterr()
    assert main(["classify", str(tmp_path)]) == 0
    for line, logits in zip(capsys.readouterr().out.splitlines(), wanted, strict=True):
        (label, score), best = line.split("\t"), logits.softmax(0).max(0)
        assert (label, float(score)) == (
            ["no", "yes", "perhaps"][best.indices],
            pytest.approx(best.values.item(), 1e-5),
        )


def test_a_recipe_spares_embeddings_and_heads_and_calibration_brings_it_nearer(tmp_path):
    model = random_model("bert", CLASSIFIER, num_labels=16)
    texts = [" ".join(f"w{word}" for word in row) for row in np.random.default_rng(0).integers(5, 64, (20, 40))]
    wanted = torch.stack(alone(model, save(tmp_path, model), texts)).numpy()
    plain = in_eager(tmp_path, "classification", quantize="mxfp4a8", skip="*.value")
    layers = catalogue.TASKS["classification"].module(tmp_path, Choices.of("mxfp4a8", skip="*.value")).named_modules()
    changed = [name.removeprefix("bert.encoder.layer.0.") for name, x in layers if "Quantised" in type(x).__name__]
    assert changed == [
        "attention.self.query",
        "attention.self.key",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ]
    calibrated = in_eager(tmp_path, "classification", quantize="mxfp4a8", calibration=["\n".join(texts), PAIRS[0]])
    errors = [np.linalg.norm(each.classify(texts) - wanted) for each in (calibrated, plain)]
    assert errors[0] < 0.7 * errors[1]
    with pytest.raises(InputError, match="writes no text"):
        in_eager(tmp_path, "classification", quantize="mxfp4a8", calibration="self")


MEAN = ("Pooling", {})


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([("WeightedLayerPooling", {}), MEAN], {}, "WeightedLayerPooling as its module 1"),
        ([MEAN, ("Router", {})], {}, "Router as its module 2"),
        ([], {}, "has nothing as its module 1"),
        ([("Pooling", {"pooling_mode": "attention"})], {}, "pooling_mode is 'attention'"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "module_input_name"),
        ([MEAN], {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([MEAN], {"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "chat templates"),
        ([MEAN], {"sentence_bert_config.json": {"tokenizer_args": {"add_eos_token": True}}}, "tokenizer_args"),
        ([MEAN], {"modules.json": [{"type": "custom_st.Transformer"}]}, "starts with custom_st.Transformer"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(bert, modules, files, message, tmp_path):
    add_modules(save(tmp_path, bert), *modules)
    for name, document in files.items():
        write(tmp_path / name, document)
    with pytest.raises(UnsupportedProgramError, match=message):
        scaledmm.from_pretrained(tmp_path)


def test_wrong_choices(bert, tmp_path):
    save(tmp_path, bert)
    with pytest.raises(InputError, match="must be one of generation, embedding, classification"):
        scaledmm.from_pretrained(tmp_path, task="tagging")
    with pytest.raises(InputError, match="an embedding model, for which rows means nothing"):
        scaledmm.from_pretrained(tmp_path, rows=2)
    with pytest.raises(UnsupportedProgramError, match="as a classifier"):
        scaledmm.from_pretrained(tmp_path, task="classification")


def test_batches_keep_to_their_limits():
    assert list(batches.by_length([3, 30, 9, 10, 10, 10, 2], batches.Limits(29, 2))) == [[1], [3, 4], [5, 2], [0, 6]]


@pytest.mark.always("nvfp4a16")
@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "nvfp4a16"])
def test_a_quantised_checkpoint_is_written_for_transformers_and_read_back(recipe, tmp_path):
    """The encoder is stored under the prefix of a head that embedding leaves out."""
    source = add_modules(save(tmp_path / "in", random_model("bert", "AutoModelForMaskedLM")), MEAN, ("Normalize", {}))
    assert main(["quantize", str(source), "--quantize", recipe, "--skip", "*.key", "-o", str(tmp_path / "out")]) == 0
    got = in_eager(tmp_path / "out", "embedding").embed(TEXTS)
    assert_close(
        got,
        in_eager(source, "embedding", quantize=recipe, skip="*.key").embed(TEXTS),
        2e-5 if recipe == "nvfp4a16" else 1e-3,
    )
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    theirs = torch.nn.Module.float(theirs.bert)
    with torch.no_grad():
        assert_close(got, [F.normalize(x.float().mean(0), dim=0) for x in alone(theirs, source, TEXTS)], 1e-3)


def test_quantised_elements_that_the_config_does_not_name_are_refused(bert, tmp_path):
    assert main(["quantize", str(save(tmp_path / "in", bert)), "--quantize", "fp8", "-o", str(tmp_path / "out")]) == 0
    edit_json(tmp_path / "out/config.json", lambda config: config["quantization_config"].update(ignore=["re:.*key"]))
    with pytest.raises(UnsupportedProgramError, match=r"self\.key\.weight as torch\.float8_e4m3fn"):
        in_eager(tmp_path / "out", "embedding")


def test_two_long_texts_are_cut_as_transformers_cuts_them_in_linear_memory(tmp_path):
    """The library would pair each part that it cuts off one with each part of the other."""
    model = random_model("bert", CLASSIFIER)
    words = [" ".join(f"w{5 + index % 59}" for index in range(count)) for count in (20, 23, 48, 49, 50, 51, 99, 100)]
    pairs = [(first, second) for first in words for second in words]
    for side in "left", "right":
        tokenizer = transformers.AutoTokenizer.from_pretrained(save(tmp_path, model, truncation_side=side))
        reader, wanted = in_eager(tmp_path, "classification")._reader, tokenizer(pairs, truncation=True)
        found = [text[:2] for text in reader.read(pairs, "", cut=True)]
        assert found == list(zip(wanted.input_ids, wanted.token_type_ids, strict=True))
    assert len(reader._encoded([("w5 " * 1000,) * 2], cut=True)[0].overflowing) < 20


def test_a_command_names_the_line_that_it_refuses(tmp_path, monkeypatch, capsys):
    save(tmp_path, random_model("bert", vocab_size=32))
    monkeypatch.setattr(lines, "model", lambda _, task: in_eager(tmp_path, task))
    monkeypatch.setattr(lines, "_LINES_AT_ONCE", 2)
    (texts := tmp_path / "texts.txt").write_text("w5\nw6\nw7\nw40\n")
    assert main(["embed", str(tmp_path), str(texts)]) == 2
    assert f"line 4 of {texts} holds the token 40" in capsys.readouterr().err


def test_no_choice_of_task_pools_a_model_of_many_vectors(bert, tmp_path, capsys):
    write(add_modules(save(tmp_path, bert), MEAN) / "config_sentence_transformers.json", {"model_type": "ColBERT"})
    with pytest.raises(UnsupportedProgramError, match="ColBERT"):
        in_eager(tmp_path, "embedding")


def test_marian_translates_though_its_class_is_named_like_a_bare_model(tmp_path):
    write(tmp_path / "config.json", {"model_type": "marian", "architectures": ["MarianMTModel"]})
    assert catalogue.task_of(tmp_path, Choices()) is catalogue.TASKS[catalogue.TRANSLATION]


def test_a_reranker_s_pairs_with_commas_do_not_pass_in_silence(tmp_path, monkeypatch, capsys):
    save(tmp_path, random_model("bert", CLASSIFIER, num_labels=1))
    monkeypatch.setattr(lines, "model", lambda _, task: in_eager(tmp_path, task))
    (pairs := tmp_path / "pairs.csv").write_text("w5,w6\n")
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert main(["classify", str(tmp_path), str(pairs)]) == 0
    assert "warning: a line has no tab" in capsys.readouterr().err
