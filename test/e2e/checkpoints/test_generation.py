"""Generating from one compiled checkpoint, through the library and the commands."""

import dataclasses
import io
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from support import forks, servers
from support.architectures import BY_NAME
from support.checkpoints import FIXTURES, random_model, save_tokenizer, token_by_token

import scaledmm
from scaledmm.cli.main import main
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.decoder import Decoder

PROMPT = torch.tensor([[1, 10, 5, 6, 11]])  # "w5 w6" in the chat template
CONTEXT = 40


@pytest.fixture(scope="module")
def model():
    return random_model("llama", max_position_embeddings=CONTEXT, num_hidden_layers=1, pad_token_id=0)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return scaledmm.from_pretrained(folder, threads=1)


def words(ids):
    return [f"w{token}" for token in ids[0, PROMPT.shape[1] :].tolist()]


def test_rows_end_at_a_stop_token_and_are_padded(llm, model):
    prompts = torch.cat([PROMPT, PROMPT + 20])
    stop = model.generate(PROMPT, max_new_tokens=3)[0, -1].item()
    wanted = model.generate(prompts, max_new_tokens=9, eos_token_id=stop)
    assert wanted[0, -1] == 0 and wanted.shape[1] > 8
    assert torch.equal(llm.generate(prompts, 9, eos_token_id=stop), wanted)


def test_padding_is_left_out_of_a_prompt(llm, model):
    prompts = torch.cat([PROMPT, PROMPT + 20])
    inputs = {"input_ids": prompts, "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5]), "max_new_tokens": 6}
    assert torch.equal(llm.generate(**inputs), model.generate(**inputs))


def test_sampling_follows_the_seed(llm):
    first, again, other = (llm.generate(PROMPT, 12, temperature=1.5, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(llm.generate(PROMPT, 12, top_k=1), llm.generate(PROMPT, 12))


def test_generation_ends_with_the_context(llm):
    with pytest.warns(UserWarning, match="cut a text short"):
        assert llm.generate(PROMPT.numpy(), 1000).shape == (1, CONTEXT)
    assert llm.generate(PROMPT.tolist(), 0).tolist() == PROMPT.tolist()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1] * 41], "41 tokens, past the model's context of 40"),
        ([[1] * 40], "fills the model's context"),
        ([[1, 100]], "100, outside the vocabulary"),
        ([[-1]], "-1, outside the vocabulary"),
        ([1, 2], r"\[batch, tokens\]"),
        ([[]], "not empty"),
        ([[1], [1, 2]], "one length"),
        (torch.ones(1, 2), "integers"),
    ],
)
def test_bad_prompts(llm, ids, message):
    with pytest.raises(scaledmm.InputError, match=message):
        llm.generate(ids)


def test_the_module_guards_its_cache(llm, model):
    def step(ids, positions, sequences):
        return llm._decoder.executable.run([np.array(x) for x in (ids, positions, sequences, [0])])[0]

    llm._decoder.executable.reset()
    llm._decoder.forget()
    step(PROMPT[0, :-1].tolist(), range(4), [1] * 4)
    refused = (
        ([5], [1], "must continue from position 0, or"),
        ([-1], [1], "must continue from position 0, or"),
        ([4], [7], "must continue from position 0, or"),
        ([2, 4], [1, 1], "consecutive"),
        ([0, 0], [1, 0], "must ascend"),
        (range(4, 41), [1] * 37, "context of 40"),
        ([0], [8], "from 0 to 7"),
        (range(900), [1] * 900, "at most 512 tokens"),
    )
    for positions, sequences, message in refused:
        with pytest.raises(scaledmm.InputError, match=message):
            step([1] * len(sequences), positions, sequences)
    torch.testing.assert_close(torch.tensor(step(PROMPT[0, -1:].tolist(), [4], [1])), model(PROMPT).logits[0, -1:])


def test_a_text_s_logits_have_the_same_bits_alone_and_in_any_batch(llm):
    decoder, texts = llm._decoder, list(np.random.default_rng(0).integers(100, size=(8, 20)))
    alone = [token_by_token(decoder, torch.tensor(text))[-1].tolist() for text in texts]
    decoder.forget()
    assert decoder.next_logits(texts).tolist() == alone  # whole prompts
    assert [decoder.next_logits(texts[:count]).tolist() for count in (3, 8)] == [alone[:3], alone]  # a token of each


def test_threads_do_not_share_a_conversation(llm, model):
    prompts = [PROMPT + shift for shift in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for prompt, got in zip(prompts, pool.map(llm.generate, prompts), strict=True):
            assert torch.equal(got, model.generate(prompt, max_new_tokens=32))


def test_the_command_streams_text_and_reports_speed(llm, folder, model, capsys):
    assert main(["generate", str(folder), "--prompt", "w5 w6", "--max-new-tokens", "7"]) == 0
    out, err = capsys.readouterr()
    assert out.split() == words(model.generate(PROMPT, max_new_tokens=7))
    assert "prompt: 5 tokens at" in err and "generated: 7 tokens at" in err and "tokens/s" in err
    assert main(["generate", str(folder), "--prompt", "w5 " * 50]) == 2
    assert "past the model's context" in capsys.readouterr().err


def test_a_conversation_keeps_its_history_and_outlives_an_interrupt(llm, folder, model, monkeypatch, capsys):
    def answer(*turns, count=3):
        prompt = torch.tensor([[token for turn in turns for token in (1, 10, *turn)] + [11]])
        return model.generate(prompt, max_new_tokens=count)[0, -count:].tolist()

    def interrupted(self, steps=itertools.count(), original=Decoder._step):  # noqa: B008
        original(self)
        if next(steps) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Decoder, "_step", interrupted)
    monkeypatch.setattr(sys, "stdin", io.StringIO("w5 w6\r\n\nw7\n/clear\nw8\n"))
    assert main(["chat", str(folder), "--system", "w4", "--max-new-tokens", "3"]) == 0
    first = answer([4], [5, 6], count=2)
    wanted = first, answer([4], [5, 6], first, [7]), answer([4], [8])
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [[f"w{i}" for i in ids] for ids in wanted]


def test_a_second_run_imports_neither_torch_nor_a_compiler(llm, folder):
    script = """
import sys
import scaledmm
from scaledmm.cli.main import main
assert main(sys.argv[1:]) == 0
assert "".join(scaledmm.from_pretrained(sys.argv[2]).chat([{"role": "user", "content": "w5"}], 2))
assert not {"torch", "transformers", "torch_mlir"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script, "generate", folder, "--prompt", "w5"], check=True)


def test_the_server_needs_no_torch_and_finishes_its_answers_at_sigterm(llm, folder, model):
    script = "import sys; sys.modules['torch'] = None; from scaledmm.cli.main import main; sys.exit(main(sys.argv[1:]))"
    with servers.started([sys.executable, "-c", script, "serve", folder, "--api-key", "k"]) as (process, url):
        client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
        messages = [{"role": "user", "content": "w5 w6"}]
        chunks = client.chat.completions.create(model=folder.name, messages=messages, n=64, stream=True)
        process.terminate()
        last = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices[0].index == 63)
        assert last.split() == words(model.generate(PROMPT, max_length=CONTEXT))
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_a_shortened_context_is_announced_from_the_cache_too(llm, folder, monkeypatch):
    read = settings.of_folder
    monkeypatch.setattr(settings, "of_folder", lambda built: dataclasses.replace(read(built), own_context=41))
    with pytest.warns(UserWarning, match="the context is 40 tokens.* allows 41"):
        scaledmm.from_pretrained(folder, threads=1)


def test_a_saved_folder_needs_no_checkpoint(llm, model, tmp_path, capsys):
    llm.save(tmp_path)
    wanted = model.generate(PROMPT, max_new_tokens=5)
    assert torch.equal(scaledmm.load(tmp_path).generate(PROMPT, 5), wanted)
    assert main(["generate", str(tmp_path), "--raw", "--prompt", "w1 w10 w5 w6 w11", "--max-new-tokens", "5"]) == 0
    assert capsys.readouterr().out.split() == words(wanted)
    assert main(["generate", str(tmp_path), "--prompt", "w5", "--quantize", "fp8"]) == 2


@pytest.mark.parametrize("target", ["cuda:sm_90", "cpu:aarch64"])
@pytest.mark.always("aarch64")
def test_compile_saves_it_for_another_machine(folder, target, tmp_path):
    assert main(["compile", str(folder), "-o", str(tmp_path), "--target", target, "--quantize", "mxfp8"]) == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["target"]["name"] == target and "tokenizer.json" in manifest["files"]


def test_inspect_takes_a_checkpoint_and_says_what_it_skips(capsys):
    assert main(["inspect", str(BY_NAME["compressed-tensors-gemma3-fp8_dynamic"])]) == 0
    out = capsys.readouterr().out
    assert "q_proj" in out and "of the checkpoint's tensors: towers for images or sound" in out


@pytest.mark.exhaustive
def test_verify_checks_a_prompt_and_a_decode_step(capsys):
    assert main(["verify", str(FIXTURES / "modelopt-nvfp4"), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["shape"] for row in rows if row["kind"] == "cached_attention"] == [[16], [16], [1], [1]]
    assert {row["shape"][0] for row in rows if row["layer"].endswith("q_proj")} == {16, 1}


def test_a_forked_child_computes_the_cache_again(llm, folder):
    with_workers, prompt = scaledmm.from_pretrained(folder, threads=2), PROMPT.numpy()
    expected = llm.generate(prompt, 4).tolist()

    def generate():
        assert with_workers.generate(prompt, 4).tolist() == expected

    generate()
    assert forks.exit_code_of(generate) == 0


def test_the_name_of_a_recipe_may_be_in_capitals(folder, capsys):
    assert main(["inspect", str(folder), "--quantize", "MXFP4a16"]) == 0
    assert "MXFP4 weight-only" in capsys.readouterr().out
