"""Prompts, streamed text and sampling, against transformers."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import save_tokenizer

import scaledmm
from scaledmm.runtime.llm.sampling import Sampling
from scaledmm.runtime.llm.text import Tokenizer

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if tools is not none %}{{ raise_exception('no tools') }}{% endif %}
    {% generation %} w{{ message | tojson | length }} {{ message.content }} {% endgeneration %}
    {% break %}
{% endfor %}
{% if add_generation_prompt %} w7{% endif %}"""


@pytest.mark.parametrize("where", ["file", "config", "named"])
def test_the_chat_template_gives_transformers_tokens(where, tmp_path):
    save_tokenizer(tmp_path)
    config = {"bos_token": {"__type": "AddedToken", "content": "w1"}}
    if where == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    else:
        named = [{"name": "tool_use", "template": "w9"}, {"name": "default", "template": TEMPLATE}]
        config["chat_template"] = named if where == "named" else TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    wanted = theirs.apply_chat_template([{"role": "user", "content": "w5 é"}], add_generation_prompt=True)
    assert Tokenizer(tmp_path).encode("w5 é") == wanted["input_ids"]
    assert Tokenizer(tmp_path).encode("w5 w6", chat=False) == [5, 6]


def test_a_template_cannot_reach_python(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(scaledmm.InputError, match=r"chat template failed.*unsafe"):
        Tokenizer(tmp_path).encode("w5")


def test_a_character_that_spans_tokens_streams_whole(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    by_byte.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert list(tokenizer.stream(tokenizer.encode("say"), tokenizer.encode(" é€"))) == [" ", "é", "€"]
    with pytest.raises(scaledmm.InputError, match="not valid UTF-8"):
        tokenizer.encode("\udcff")


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 8, 1.0), (0.5, 4, 1.0), (2.0, 6, 0.7)])
def test_sampling_has_transformers_distribution(temperature, top_k, top_p):
    logits = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 0.25]])
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    wanted = warpers(None, logits).softmax(1)[0].numpy()
    sampling, random = Sampling(temperature, top_k, top_p), np.random.default_rng(0)
    shares = np.bincount([sampling.choose(logits[0].numpy(), random) for _ in range(4000)], minlength=8) / 4000
    assert np.abs(shares - wanted).max() < 0.025
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": 1.5}])
def test_bad_sampling_settings(settings):
    with pytest.raises(scaledmm.InputError, match=next(iter(settings))):
        Sampling(**settings)


def test_logits_that_are_not_finite_give_no_token():
    with pytest.raises(scaledmm.InputError, match="not finite"):
        Sampling().choose(np.array([1.0, np.nan]), np.random.default_rng(0))
