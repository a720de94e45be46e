"""`generate`, `stream` and `chat` against transformers' `generate`, with transformers' model behind both."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import random_model
from support.language_models import by_byte, calls_of, files_for, noise, stub

import scaledmm
from scaledmm.runtime.llm import options

PROMPTS = torch.tensor([[3, 4, 5, 6], [7, 8, 9, 10], [11, 12, 13, 14]])
LETTERS = "abcdefghij"
HELLO = [{"role": "user", "content": "Hello"}]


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
def make(model, tokenizer):
    def predict(text):
        return model(torch.tensor(text)[None]).logits[0, -1].numpy()

    return lambda rows=2, files=None, **more: stub(
        predict, 100, files_for(tokenizer) if files is None else files, rows=rows, **more
    )


def test_a_prompt_takes_the_row_of_one_that_stops(make, model):
    llm, stop = make(), model.generate(PROMPTS[:1], max_new_tokens=2)[0, -1].item()
    options = {"max_new_tokens": 4, "eos_token_id": stop, "pad_token_id": 77}
    assert torch.equal(llm.generate(PROMPTS, **options), model.generate(PROMPTS, **options))
    assert [len(set(rows)) for rows in calls_of(llm)] == [2, 2, 2, 2, 1, 1]
    assert llm.generate(PROMPTS, **options, return_dict_in_generate=True).finish_reasons == ["stop", "length", "length"]


def test_the_context_ends_a_text_aloud(make):
    llm = make(context=8)
    with pytest.warns(UserWarning, match="context of 8 tokens cut"):
        llm.generate(PROMPTS, 5)
    for count, reason in (4, "length"), (5, "context"):
        stream = llm.stream(PROMPTS[:1], count)
        assert (next(stream), stream.finish_reason)[1] is None
        assert len(list(stream)) == 3 and stream.finish_reason == reason


@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 0.3, "max_new_tokens": 9, "temperature": 5.0},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2, "max_length": 25},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [*range(50, 200)], "max_new_tokens": 9},
        {"forced_bos_token_id": 7, "forced_eos_token_id": 8, "begin_suppress_tokens": [*range(90)], "max_length": 6},
        {"bad_words_ids": [[a, b] for a in range(40) for b in range(60)] + [[1]], "max_new_tokens": 6},
        {"min_length": 7, "eos_token_id": [*range(80)], "max_length": 12},
        {"min_new_tokens": 4, "min_length": 9, "eos_token_id": [*range(80)], "max_length": 12},
    ],
    ids=lambda config: next(iter(config)),
)
def test_the_checkpoint_gives_the_defaults(config, make, model, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    llm = make(defaults=options.of_checkpoint(tmp_path), stop_tokens=tuple(config.get("eos_token_id", ())))
    for prompt in PROMPTS[:1], PROMPTS[:1, :1]:
        wanted = model.generate(prompt, transformers.GenerationConfig(**config))
        assert torch.equal(llm.generate(prompt), wanted)
        assert not torch.equal(make().generate(prompt, wanted.shape[1] - prompt.shape[1]), wanted)


def test_a_call_overrides_the_checkpoint_s_sampling(make):
    llm, plain = make(defaults={"do_sample": True, "temperature": 3.0, "top_k": 20}), make()
    greedy, sampled = plain.generate(PROMPTS, 6), plain.generate(PROMPTS, 6, temperature=3.0, top_k=20, seed=0)
    assert torch.equal(llm.generate(PROMPTS, 6, seed=0), sampled) and not torch.equal(sampled, greedy)
    for given in {"do_sample": False}, {"temperature": 0}, {"top_k": 1}:
        assert torch.equal(llm.generate(PROMPTS, 6, **given), greedy)


def test_a_default_that_cannot_be_followed_is_named(make):
    with pytest.warns(UserWarning, match="sets num_beams to 4"):
        make(defaults={"num_beams": 4}).generate(PROMPTS, 1)
    with pytest.raises(scaledmm.InputError, match=r"top_p is 7 in the checkpoint's generation_config\.json"):
        make(defaults={"do_sample": True, "top_p": 7}).generate(PROMPTS, 1)
    with pytest.raises(scaledmm.InputError, match="max_length is 4 in the checkpoint's"):
        make(defaults={"max_length": 4}).generate(PROMPTS)


def test_padding_is_found_without_a_mask(make, model):
    padded = PROMPTS.masked_fill(PROMPTS < 5, 0)
    wanted = model.generate(padded, max_new_tokens=4, attention_mask=padded != 0)
    assert torch.equal(make(pad_token=0).generate(padded, 4), wanted)
    with pytest.raises(scaledmm.InputError, match="pass attention_mask"):
        make(stop_tokens=(0,)).generate(padded, 4)
    make(stop_tokens=(0,)).generate(torch.nn.functional.pad(PROMPTS, (1, 0)), 1)


def test_presence_and_frequency_count_only_the_new_tokens():
    llm = stub(lambda _: [3.0, 2.3, 0.0], 3)
    assert list(llm.stream([[0, 0]], 4, presence_penalty=1)) == [0, 1, 0, 0]
    assert list(llm.stream([[0, 0]], 8, frequency_penalty=1)) == [0, 1, 0, 1, 0, 1, 0, 2]
    assert list(llm.stream([[0, 0]], 1, logit_bias={2: 4})) == [2]


def test_a_hook_is_called_as_transformers_calls_one(make, model):
    hooks = transformers.LogitsProcessorList([lambda ids, scores: scores.roll(int(ids[0, -1]), 1)])
    wanted = model.generate(PROMPTS[:1], max_new_tokens=5, logits_processor=hooks)
    assert torch.equal(make().generate(PROMPTS[:1], 5, logits_processor=hooks), wanted)


def test_a_hook_that_fails_harms_no_other_stream(make):
    llm = make(rows=3)
    hooks = [lambda _, scores: scores[:, : 100 - len(calls_of(llm)) // 3], lambda _, scores: llm(PROMPTS)]
    short, calling = (llm.stream(PROMPTS[:1], 9, logits_processor=hook) for hook in hooks)
    next(short)
    assert torch.equal(llm.generate(PROMPTS[1:], 6), make().generate(PROMPTS[1:], 6))
    for stream, message in (short, "of the shape"), (calling, "cannot call the model"):
        with pytest.raises(scaledmm.InputError, match=message):
            list(stream)


def test_top_log_probabilities(make, model):
    wanted = model.generate(PROMPTS[:1], max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    values, tokens = torch.cat(wanted.logits).log_softmax(1).topk(4)
    stream = make().stream(PROMPTS[:1], 3, top_logprobs=4)
    assert list(stream) == stream.token_ids and stream.logprobs == pytest.approx(values[:, 0].tolist(), abs=1e-5)
    (of_batch,) = make().generate(PROMPTS[:1], 3, top_logprobs=4, return_dict_in_generate=True).top_logprobs
    for top in stream.top_logprobs, of_batch:
        assert [list(each) for each in top] == tokens.tolist()
        torch.testing.assert_close(torch.tensor([list(each.values()) for each in top]), values)


def test_noise_is_held_to_a_schema():
    llm = stub(noise(300), 300, files_for(by_byte()), context=400)
    properties = {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 3, "maximum": 99}}
    person = {"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": False}
    for seed, schema in enumerate([person, person, properties["age"], {"enum": ["é", 1, 10]}]):
        answer = llm.chat(HELLO, json_schema=schema, temperature=1, seed=seed)
        jsonschema.validate(json.loads("".join(answer)), schema)
        assert answer.finish_reason == "stop"
    for schema in {"type": "colour"}, {"type": "array", "uniqueItems": True}, {"enum": [len]}:
        with pytest.raises(scaledmm.InputError, match="schema"):
            llm.chat(HELLO, json_schema=schema)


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


def test_a_stream_that_is_left_gives_up_its_row_and_can_go_on():
    llm, prompts = stub(noise(20), 20, rows=1), PROMPTS.numpy()
    wanted = stub(noise(20), 20).generate(prompts, 40)
    stream = llm.stream(prompts[:1], 40)
    first = next(stream)
    assert (llm.generate(prompts[1:2], 40) == wanted[1]).all() and len(calls_of(llm)) == 17 + 40
    assert [first, *stream] == wanted[0, 4:].tolist()


def test_streams_that_share_a_prefix_decode_together():
    llm, prompts = stub(noise(20), 20, rows=3), np.array([[*range(18), last] for last in range(3)])
    tokens = list(zip(*(llm.stream(prompt[None], 30) for prompt in prompts), strict=True))
    assert np.array(tokens).T.tolist() == stub(noise(20), 20, rows=1).generate(prompts, 30)[:, 19:].tolist()
    assert len(calls_of(llm)) == 32 and sum(map(len, calls_of(llm))) == 3 * (19 + 29)


def test_threads_get_what_they_would_alone():
    llm, prompts = stub(noise(20), 20, rows=3), [[[first, 1]] for first in range(20)]
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(lambda prompt: list(llm.stream(prompt, 40)), prompts))
    assert found == [list(stub(noise(20), 20).stream(prompt, 40)) for prompt in prompts]


def test_a_long_prompt_does_not_stall_a_stream():
    llm = stub(noise(20), 20, context=600)
    stream = llm.stream([[1]], 99)
    next(stream)
    llm.generate([[2] * 500], 1)
    assert [(rows.count(0), len(rows)) for rows in calls_of(llm)[1:]] == [(1, 66)] * 7 + [(1, 46)]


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
    [
        *({"num_beams": 2}, {"stop_strings": ""}, {"stop_strings": [1]}, {"eos_token_id": "</s>"}, {"seed": -1}),
        *({"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": 1.5}, {"min_p": 2}, {"tempo": 1}),
        *({"repetition_penalty": 0}, {"logit_bias": {100: 1}}, {"logit_bias": {"a": 1}}, {"bad_words_ids": [1]}),
        *({"json_schema": "{}"}, {"logits_processor": 1}, {"presence_penalty": np.inf}, {"do_sample": "no"}),
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_any_token(options, make):
    for method in make().generate, make().stream:
        with pytest.raises(scaledmm.InputError, match=next(iter(options))):
            method(PROMPTS[:1], **options)


def test_a_step_that_one_text_fails_harms_none_that_shared_it():
    def predict(text):
        if text[0] == 0 and len(text) > 3:
            raise MemoryError
        return noise(20)(text)

    llm = stub(predict, 20, rows=3, rewind=0)
    good, bad = [llm.stream([[first]], 9) for first in (1, 2)], llm.stream([[0]], 9)
    firsts = list(map(next, good))
    with pytest.raises(MemoryError):
        list(bad)
    found = [[first, *stream] for first, stream in zip(firsts, good, strict=True)]
    assert found == stub(noise(20), 20).generate([[1], [2]], 9)[:, 1:].tolist() and calls_of(llm)[-2] == [0, 1]


def test_a_stop_token_that_the_length_forces_ends_a_text_for_its_length():
    llm = stub(lambda text: np.eye(3)[2 * (text[0] == 1)], 3, stop_tokens=(2,), defaults={"forced_eos_token_id": 2})
    result = llm.generate([[0], [1]], 3, attention_mask=[[1], [1]], return_dict_in_generate=True)
    assert (result.sequences[0].tolist(), result.finish_reasons) == ([0, 0, 0, 2], ["length", "stop"])


@pytest.mark.parametrize("config", [{"num_return_sequences": 2}, {"token_healing": True}, {"max_time": 1}], ids=str)
def test_other_settings_that_change_transformers_result_are_named(config, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match=f"sets {next(iter(config))} to"):
        stub(noise(20), 20, defaults=options.of_checkpoint(tmp_path)).generate(PROMPTS, 1)


def test_a_stream_that_is_closed_behind_its_end_is_cancelled():
    llm = stub(noise(20), 20)
    next(stream := llm.stream([[1]], 3))
    llm.generate([[2]], 5)
    stream.close()
    assert stream.finish_reason == "cancelled"
