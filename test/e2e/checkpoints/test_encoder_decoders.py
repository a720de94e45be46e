"""Compiled encoder-decoders, against transformers."""

import functools

import numpy as np
import openai
import pytest
import torch
from support.checkpoints import error
from support.encoder_decoders import FAMILIES, SOURCES, features, saved
from support.servers import serving

import scaledmm
from scaledmm.checkpoints import Choices
from scaledmm.checkpoints.models.layers import cross_attention
from scaledmm.checkpoints.tasks import translation
from scaledmm.cli.main import main

TARGETS = torch.randint(5, 50, (3, 45), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """It has fewer rows than SOURCES."""
    folder = tmp_path_factory.mktemp("t5")
    original = saved("t5", folder / "checkpoint", no_repeat_ngram_size=2)
    scaledmm.from_pretrained(folder / "checkpoint", rows=2, context=700).save(folder / "compiled")
    return original, scaledmm.load(folder / "compiled"), folder


def assert_is_like(model, original, sources, **given):
    wanted = original(sources, **given, decoder_input_ids=TARGETS).logits
    torch.testing.assert_close(model(sources, **given, decoder_input_ids=TARGETS), wanted, atol=1e-4, rtol=0)
    wanted = original.generate(sources, **given, max_new_tokens=20)
    assert len(wanted.unique(dim=0)) == len(sources)
    assert torch.equal(model.generate(sources, **given, max_new_tokens=20), wanted)


def test_t5_gives_transformers_logits_and_tokens(t5):
    original, model, _ = t5
    assert_is_like(model, original, SOURCES, attention_mask=SOURCES != 1)
    long = torch.randint(5, 64, (1, 600))
    wanted = original(long, decoder_input_ids=long[:, :300]).logits
    assert max(map(error, model(long, decoder_input_ids=long[:, :300])[0], wanted[0])) < 1e-4
    given = {"input_ids": SOURCES[2:], "decoder_input_ids": torch.tensor([[7, 8]]), "max_new_tokens": 4}
    assert torch.equal(model.generate(**given), original.generate(**given))


def test_streams_that_take_each_other_s_rows_keep_their_own_sources(t5):
    original, model, _ = t5
    sources = [torch.tensor([[token, 30, token, 2]]) for token in (9, 10, 11)]
    streams = [model.stream(source, 40, min_new_tokens=40) for source in sources]
    got = torch.tensor(list(zip(*streams, strict=True))).T
    assert torch.equal(got, original.generate(torch.cat(sources), max_new_tokens=40, min_new_tokens=40)[:, 1:])


def test_the_generate_command_prints_the_answer_alone(t5, capsys):
    original, _, folder = t5
    assert main(["generate", str(folder / "compiled"), "--prompt", "w9 w30", "--max-new-tokens", "6"]) == 0
    wanted = original.generate(torch.tensor([[0, 9, 30, 2]]), max_new_tokens=6)[0].tolist()
    assert capsys.readouterr().out == " ".join(f"w{token}" for token in wanted if token > 4) + "\n"


def test_the_server_completes_each_source(t5):
    original, model, _ = t5
    sources, texts = [[0, 9, 30, 2], [0, 44, 2], [0, 12, 50, 41, 2]], ["w9 w30", "w44", "w12 w50 w41"]
    keeping = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    with serving(model) as server:
        create = functools.partial(server.openai.completions.create, model="m", max_tokens=6)
        reply = create(prompt=texts, logprobs=1)
        for source, choice in zip(sources, reply.choices, strict=True):
            wanted = original.generate(torch.tensor([source]), **keeping)
            tokens = wanted.sequences[0, 1:]
            assert choice.text == " ".join(f"w{token}" for token in tokens if token > 4)
            assert "".join(each.choices[0].text for each in create(prompt=source, stream=True)) == choice.text
            scores = torch.cat(wanted.logits).log_softmax(1)[range(len(tokens)), tokens]
            assert choice.logprobs.token_logprobs == pytest.approx(scores.tolist(), abs=1e-4)
            for token, offset in zip(tokens, choice.logprobs.text_offset, strict=True):
                assert token < 5 or choice.text[offset:].split()[0] == f"w{token}"
        assert reply.usage.prompt_tokens == 12 and create(prompt=[5] * 700).choices
        for options, message in ({"prompt": [5] * 701}, "has 701; shorten"), ({"prompt": "w9", "echo": True}, "echo"):
            with pytest.raises(openai.BadRequestError, match=message):
                create(**options)
        with pytest.raises(openai.BadRequestError, match="send a prompt to /v1/completions"):
            server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "w9"}])


def test_the_module_refuses_to_read_a_source_that_it_does_not_hold(t5):
    executable = scaledmm.runtime.open_executable(t5[2] / "compiled")
    zero = np.zeros(1, np.int64)
    executable.run([SOURCES[0].numpy(), zero], function="encode")
    executable.run([zero, zero, zero, zero, zero + 6])
    for row, end in (0, 7), (1, 0):
        with pytest.raises(scaledmm.InputError, match="only a source that was encoded"):
            executable.run([zero, zero, zero + row, zero, zero + end])


def test_evaluate_and_bench_take_the_folder(t5, tmp_path, capsys):
    original, model, folder = t5
    other = saved("t5", tmp_path)
    other.lm_head.weight *= 1.5
    other.save_pretrained(tmp_path)
    answer = other.generate(SOURCES[:1], max_new_tokens=48)
    q, p = (each(SOURCES[:1], decoder_input_ids=answer[:, :-1]).logits[0].log_softmax(1) for each in (original, other))
    report = scaledmm.evaluate(model, tmp_path, SOURCES[:1])
    assert (report.kl, report.tokens) == (pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), 1e-3), len(p))
    assert main(["bench", str(folder / "compiled"), "--threads", "1"]) == 0
    assert "Encoding a source of shape [24] takes" in capsys.readouterr().out


def test_bad_requests(t5):
    _, model, _ = t5
    for options, message in [
        ({"input_ids": [[5] * 701]}, "the source has 701 tokens, past the model's 700"),
        ({"input_ids": [[64]]}, "outside the vocabulary"),
        ({}, "give the source once"),
        ({"input_ids": SOURCES}, "look padded with the token 1; pass attention_mask"),
        ({"input_ids": [[5]], "language": "en"}, "are for Whisper"),
        ({"input_ids": [[5], [6]], "decoder_input_ids": [[5]]}, r"of shape \[2, tokens\]"),
        ({"input_ids": SOURCES, "num_beams": 4}, "does not implement it"),
    ]:
        with pytest.raises(scaledmm.InputError, match=message):
            model.generate(**options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["m2m_100", "marian", "mbart", "mt5", "pegasus"])
def test_other_families_pass_their_trial_and_a_wrong_one_is_refused(kind, tmp_path, monkeypatch):
    saved(kind, tmp_path)
    assert translation.built(tmp_path, Choices()).settings.source.start == FAMILIES[kind]["decoder_start_token_id"]
    monkeypatch.setattr(cross_attention, "cross_attend", lambda query, *_: query)
    with pytest.raises(scaledmm.UnsupportedProgramError, match="whose logits would be off"):
        translation.built(tmp_path, Choices())


@pytest.mark.exhaustive
def test_calibration_and_a_quantised_checkpoint(tmp_path):
    original = saved("bart", source := tmp_path / "source")
    (texts := tmp_path / "texts.txt").write_text("\n".join(" ".join(f"w{x}" for x in row) for row in TARGETS.tolist()))
    wanted, errors = original(TARGETS[:1, :24], decoder_input_ids=TARGETS[1:2, :5]).logits[0], []
    for name, options in ("plain", []), ("calibrated", ["--calibration", str(texts)]):
        assert main(["quantize", str(source), "--quantize", "nvfp4a16", *options, "-o", str(tmp_path / name)]) == 0
        errors.append(
            error(translation.built(tmp_path / name, Choices()).both()(TARGETS[0, :24], TARGETS[1, :5])[0], wanted)
        )
    assert errors[0] != errors[1] and 0.01 < min(errors) <= max(errors) < 0.4


@pytest.mark.exhaustive
def test_bart_with_its_forced_tokens(tmp_path):
    forced = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 6, "no_repeat_ngram_size": 2}
    original = saved("bart", tmp_path, **forced)
    assert_is_like(scaledmm.from_pretrained(tmp_path), original, SOURCES, attention_mask=SOURCES != 1)


@pytest.mark.exhaustive
def test_whisper(tmp_path):
    original, sounds = saved("whisper", tmp_path, repetition_penalty=2.0), features(3)
    assert_is_like(model := scaledmm.from_pretrained(tmp_path), original, sounds)
    for options in {"language": ["french", "en", "<|de|>"]}, {"task": "translate"}, {"return_dict_in_generate": True}:
        got, wanted = (each.generate(input_features=sounds, max_new_tokens=9, **options) for each in (model, original))
        assert torch.equal(getattr(got, "sequences", got), getattr(wanted, "sequences", wanted))
    with pytest.raises(scaledmm.InputError, match=r"30 seconds of sound, floats of shape \[16, 80\]"):
        model.generate(sounds[..., :70])


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_the_commands_for_any_source(command, tmp_path):
    saved("t5", tmp_path)
    assert main([command, str(tmp_path), "--quantize", "mxint8a8", "--head", "int8", "--context", "64"]) == 0
