"""Calibrated checkpoints, in eager, against the original in transformers."""

import sys

import pytest
import tokenizers
import torch
from support.architectures import saved_model
from support.checkpoints import error, random_model, save_tokenizer

import scaledmm
from scaledmm.checkpoints import calibrating, compiling, samples
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.models import eager
from scaledmm.cli.main import main
from scaledmm.quantisation import calibration

# Few tokens make the layers' inputs correlated, as those of a trained model are.
TEXTS = torch.randint(12, (9, 48), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}


def saved(folder, kind="llama", **settings):
    model = random_model(kind, **settings)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder)


def assembled(folder, quantize, **options):
    return compiling.assembled(folder, Choices.of(quantize, context=64, rows=1, **options))


def logits(folder, quantize, **options):
    return torch.from_numpy(eager.scheduler(assembled(folder, quantize, **options)).logits(TEXTS[0].numpy()))


@pytest.mark.parametrize(
    ("kind", "recipe"), [("llama", "nvfp4a8"), ("llama", "nvfp4"), ("llama", "mxfp4a16"), ("qwen3_moe", "nvfp4a8")]
)
@pytest.mark.always("nvfp4a8")
def test_calibration_brings_an_unseen_text_nearer(kind, recipe, tmp_path):
    wanted = saved(tmp_path, kind, **EXPERTS if "moe" in kind else {})(TEXTS[:1]).logits[0]
    only = {"skip": ["*.self_attn"]} if "moe" in kind else {}
    plain, calibrated = (logits(tmp_path, recipe, calibration=given, **only) for given in (None, TEXTS[1:]))
    share = 0.9 if recipe == "nvfp4" else 0.8  # no weight makes up for all that FP4 activations lose
    assert error(calibrated, wanted) < share * error(plain, wanted)


def test_texts_are_their_tokens_and_the_result_is_cached(llama, monkeypatch):
    by_ids = logits(llama[0], "mxfp4a8", calibration=TEXTS[1:])
    texts = [" ".join(f"w{token}" for token in row) for row in TEXTS[1:].tolist()]
    assert torch.equal(logits(llama[0], "mxfp4a8", calibration=texts), by_ids)
    monkeypatch.setattr(calibration, "calibrate", None)
    assert torch.equal(logits(llama[0], "mxfp4a8", calibration=texts), by_ids)


def test_each_window_starts_with_the_opening_token(tmp_path):
    save_tokenizer(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert samples.cut(["w5 w6 w7", (8, 9)], tmp_path, 3) == [[1, 5, 6], [1, 7], [8, 9]]


def test_sampled_texts_are_repeatable_and_follow_the_model(llama, monkeypatch):
    folder, model = llama
    found = []
    monkeypatch.setenv("SCALEDMM_CACHE_GB", "0")
    monkeypatch.setattr(samples, "SAMPLED_TOKENS", 12)
    monkeypatch.setattr(calibrating.samples, "check_ids", lambda texts, _: found.append(torch.tensor(texts)))
    with torch.random.fork_rng():
        first, second = (logits(folder, "nvfp4a8", calibration="self") for _ in map(torch.manual_seed, (1, 2)))
    assert torch.equal(first, second) and len(found[0].unique(dim=0)) == samples.SAMPLED_TEXTS
    # The surprise of a text that is drawn from the model is, on average, the model's entropy.
    chances = model(found[0]).logits[:, :-1].log_softmax(2)
    surprise, entropy = -chances.gather(2, found[0][:, 1:, None]).mean(), -(chances.exp() * chances).sum(2).mean()
    assert abs(surprise - entropy) < 0.15 and -chances.mean() > entropy + 0.5


def test_layers_are_skipped_or_given_another_recipe_by_name(llama):
    tensors = assembled(llama[0], "nvfp4a8", skip="model.layers.0", layers={"*.down_proj": "fp8"}).tensors
    names = "0.mlp.down_proj", "1.mlp.down_proj", "1.mlp.up_proj"
    found = [tensors[f"model.layers.{name}.weight"].dtype for name in names]
    assert found == [torch.float32, torch.float8_e4m3fn, torch.float4_e2m1fn_x2]


def test_a_router_or_the_head_gets_a_recipe_only_by_its_own_name(tmp_path):
    saved_model("qwen3_5_moe_text", tmp_path)
    names = "model.layers.1.mlp.shared_expert_gate", "lm_head", "model.layers.1.self_attn.q_proj"
    for pattern, wanted in ("model.layers.1", [2]), ("*", [2]), ("*_gate", [0]), ("lm_head", [1]):
        tensors = assembled(tmp_path, "mxfp4", layers={pattern: "fp8"}).tensors
        assert [i for i, name in enumerate(names) if tensors[f"{name}.weight"].dtype == torch.float8_e4m3fn] == wanted


def test_each_text_keeps_its_own_positions(tmp_path):
    """Gemma 4 runs a linear before it looks its angles up, so the other texts start in between."""
    saved_model("gemma4_text", tmp_path, enable_moe_block=False)
    texts, name = [TEXTS[1], TEXTS[2, :11]], "model.layers.0.self_attn.o_proj.weight"
    found = [assembled(tmp_path, "mxint8a8", calibration=each, skip="*.mlp") for each in (texts, texts[::-1])]
    # The order of a sum may move a few roundings.
    assert torch.eq(*(each.tensors[name].load() for each in found)).float().mean() > 0.9


def test_transformers_stays_as_it_was_when_the_first_text_ends_first(tmp_path, monkeypatch):
    """A text of one token needs few experts, and so reaches the tied head before the others do."""
    home = sys.modules[saved(tmp_path, "qwen3_moe", tie_word_embeddings=True, **EXPERTS).__module__]
    monkeypatch.setattr(home, "apply_rotary_pos_emb", rotation := home.apply_rotary_pos_emb)
    for token in range(3):
        assembled(tmp_path, "fp8", calibration=[[token], TEXTS[1]], skip="*.self_attn")
        assert home.apply_rotary_pos_emb is rotation


@pytest.mark.parametrize(
    ("quantize", "options", "message"),
    [
        (None, {"calibration": "self"}, "give quantize too"),
        (None, {"skip": ["lm_head"]}, "give quantize too"),
        ("fp8", {"calibration": "some text"}, "a list of texts"),
        ("fp8", {"calibration": [" "]}, "holds no text"),
        ("fp8", {"calibration": [b"12"]}, "a list of texts"),
        ("fp8", {"calibration": [__file__]}, "names a file"),
        ("fp8", {"layers": {"lm_head*": "mxfp8"}}, "did you mean 'lm_head'"),
        ("fp8", {"calibration": [[1.5]]}, "a list of texts"),
        ("fp8", {"calibration": [[100]]}, "token 100, outside the vocabulary"),
        ("fp8", {"skip": ["down_proj"]}, r"did you mean '\*.down_proj'"),
        ("fp8", {"skip": ["*"]}, "would change no layer"),
        ("fp8", {"layers": {"lm_head": "fp7"}}, "the recipe of lm_head is 'fp7'"),
    ],
)
def test_bad_options(quantize, options, message, llama):
    with pytest.raises(scaledmm.InputError, match=message):
        assembled(llama[0], quantize, **options)


def test_a_calibration_file_as_people_save_it(llama, tmp_path, monkeypatch, capsys):
    def seen(data):
        (tmp_path / "text").write_bytes(data)
        return main(["inspect", str(llama[0]), "--quantize", "fp8", "--calibration", str(tmp_path / "text")])

    def refuse(folder, choices):
        raise scaledmm.InputError(repr(choices.calibration))

    monkeypatch.setattr(compiling, "calibrated", refuse)
    assert seen(b"\xef\xbb\xbfw1\r\nw2") == 2 and r"('w1\nw2',)" in capsys.readouterr().err
    assert seen("w1".encode("utf-16")) == 2 and "is not UTF-8" in capsys.readouterr().err
