"""`generate`, `stream` and `chat` against transformers' `generate`, with transformers' model behind both."""

import threading
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import files_of, random_model

import scaledmm
from scaledmm.runtime.llm import language_model

PROMPTS = torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10], [11, 12, 13, 14]])
LETTERS = "abcdefghij"


class EagerDecoder:
    def __init__(self, model, rows):
        self.model, self.turn, self.sizes = model, threading.Lock(), []
        self.settings = SimpleNamespace(context=60, vocabulary=100, rows=rows, stop_tokens=(), pad_token=None)

    def next_logits(self, texts):
        assert self.turn.locked()
        self.sizes.append(len(texts))
        return torch.stack([self.model(torch.tensor(text)[None]).logits[0, -1] for text in texts]).numpy()


@pytest.fixture(scope="module")
def model():
    return random_model("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def tokenizer():
    """Each token is two letters, so that a string can start and end inside tokens."""
    pairs = [first + second for first in LETTERS for second in LETTERS]
    by_pair = tokenizers.Tokenizer(tokenizers.models.WordLevel({pair: i for i, pair in enumerate(pairs)}, "aa"))
    by_pair.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(".."), "isolated")
    by_pair.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ ending | default('jj') }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=by_pair, chat_template=template)


@pytest.fixture
def make(model, tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(tmp_path)

    def make(rows=2, files=None):
        monkeypatch.setattr(language_model, "Decoder", lambda _: EagerDecoder(model, rows))
        folder = SimpleNamespace(contents=files_of(tmp_path) if files is None else files)
        return language_model.LanguageModel(SimpleNamespace(folder=folder))

    return make


def test_rows_decode_together_until_each_stops(make, model):
    llm, stop = make(), model.generate(PROMPTS[:1], max_new_tokens=2)[0, -1].item()
    options = {"max_new_tokens": 4, "eos_token_id": stop, "pad_token_id": 77}
    assert torch.equal(llm.generate(PROMPTS, **options), model.generate(PROMPTS, **options))
    assert llm._decoder.sizes == [2, 2, 1, 1, 1, 1, 1, 1]


def test_samples_do_not_depend_on_the_grouping(make):
    same = PROMPTS[:1].repeat(3, 1)
    alone, together = (make(rows).generate(same, 8, temperature=2.0, seed=1) for rows in (1, 3))
    assert torch.equal(alone, together) and len(alone.unique(dim=0)) == 3
    assert list(make().stream(same[:1], 8, temperature=2.0, seed=1)) == alone[0, 4:].tolist()


def test_repetition_penalty_and_log_probabilities(make, model):
    options = {"max_new_tokens": 20, "repetition_penalty": 1.8}
    wanted = model.generate(PROMPTS, **options, return_dict_in_generate=True, output_logits=True)
    texts, logprobs = make().generate(PROMPTS, **options, return_logprobs=True)
    assert torch.equal(texts, wanted.sequences) and not torch.equal(texts, make().generate(PROMPTS, 20))
    torch.testing.assert_close(logprobs, model.compute_transition_scores(texts, wanted.logits, normalize_logits=True))


# The prompt is the first 8 letters.
@pytest.mark.parametrize(("start", "end", "tokens"), [(13, 17, 9), (12, 16, 8), (5, 9, 5), (4, 8, 12)])
def test_stop_strings(start, end, tokens, make, model, tokenizer):
    text = tokenizer.decode(model.generate(PROMPTS[:1], max_new_tokens=8)[0])
    options = {"max_new_tokens": 8, "stop_strings": ["jjjjj", text[start:end]]}
    wanted = model.generate(PROMPTS[:1], **options, tokenizer=tokenizer)
    assert wanted.shape[1] == tokens
    assert torch.equal(make().generate(PROMPTS[:1], **options), wanted)
    assert torch.equal(make(files={}).generate(PROMPTS[:1], **options, tokenizer=tokenizer), wanted)


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_gets_what_transformers_sends(make, model):
    ours, theirs = Recorder(), Recorder()
    make().generate(PROMPTS[:1], 5, streamer=ours)
    model.generate(PROMPTS[:1], max_new_tokens=5, streamer=theirs)
    assert ours == theirs and len(ours) == 7
    with pytest.raises(scaledmm.InputError, match="one prompt"):
        make().generate(PROMPTS, streamer=ours)
    assert ours[7:] == ["end"]


def test_a_stream_that_is_left_keeps_nothing_waiting(make, model):
    llm, wanted = make(), model.generate(PROMPTS[:1], max_new_tokens=5)
    stream = llm.stream(PROMPTS[:1], 5)
    first = next(stream)
    assert not llm._decoder.turn.locked()
    llm.generate(PROMPTS[1:], 2)
    assert [first, *stream] == wanted[0, 4:].tolist()


def test_chat(make, model, tokenizer):
    llm, messages = make(), [{"role": "system", "content": "abcd"}, {"role": "user", "content": "efgh"}]
    prompt = tokenizer.apply_chat_template(messages, ending="ii", return_tensors="pt")["input_ids"]
    wanted = model.generate(prompt, max_new_tokens=55)[0, 5:].tolist()
    assert list(llm.chat(messages, ending="ii")) == tokenizer.convert_ids_to_tokens(wanted)
    before_stop = wanted[: wanted.index(wanted[3])]
    assert "".join(llm.chat(messages, ending="ii", eos_token_id=wanted[3])) == tokenizer.decode(before_stop)
    with pytest.raises(scaledmm.InputError, match=r"no tokenizer\.json"):
        make(files={}).chat(messages)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"stop_strings": ""}, {"stop_strings": [1]}, {"eos_token_id": "</s>"}, {"seed": -1}],
    ids=str,
)
def test_a_bad_option_is_named_before_any_token(options, make):
    for method in make().generate, make().stream:
        with pytest.raises(scaledmm.InputError, match=next(iter(options))):
            method(PROMPTS[:1], **options)
