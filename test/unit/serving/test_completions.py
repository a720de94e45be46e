"""Chat completions and completions through the official client, against the model's own methods."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import tokenizers
import torch
from support.language_models import by_byte, calls_of, parrot
from support.servers import metric, serving

TOKENIZER = by_byte()
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}}
TOOLS = [{"type": "function", "function": ADD}]
CALL = '^tool_call>\n{"name": "add", "arguments": {"a": %s}}\n^/tool_call>'


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


class Owner(pydantic.BaseModel):
    pet: Pet
    is_happy: bool


@pytest.fixture(scope="module")
def server():
    with serving(parrot(TOKENIZER, rows=4)) as server:
        yield server


def user(text):
    return [{"role": "user", "content": text}]


def chat(server, text, **options):
    """The whole reply, once the streamed one has proved to be the same."""
    given = {"model": "m", "messages": user(text) if isinstance(text, str) else text, **options}
    whole = server.openai.chat.completions.create(**given)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**given, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)

    def essence(reply):
        for each in reply.choices:
            calls = [(call.function.name, call.function.arguments) for call in each.message.tool_calls or ()]
            reasoning = getattr(each.message, "reasoning_content", None)
            yield each.message.content or None, reasoning, calls, each.finish_reason, each.logprobs, reply.usage

    assert list(essence(state.current_completion_snapshot)) == list(essence(whole))
    return whole


def test_an_answer_with_its_usage_and_its_reason(server):
    reply = chat(server, "say: né €\n")
    prompt = TOKENIZER.apply_chat_template(user("say: né €\n"), add_generation_prompt=True)["input_ids"]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (" né €\n", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (len(prompt), 10, "m")
    (cut,) = chat(server, "say:né", max_completion_tokens=2).choices
    assert (cut.message.content, cut.finish_reason) == ("n\ufffd", "length")
    assert chat(server, "say:a", max_tokens=0).usage.completion_tokens == 0


def test_a_stop_string_is_left_out_and_only_the_answer_can_hold_it(server):
    reply = chat(server, "say:abcabd!", stop=["abd", "\nab", "d!"])
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("abc", 6)
    assert chat(server, "say:abcab", stop="abd").choices[0].message.content == "abcab"


def test_sampling_is_the_model_s_own(server):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3, "frequency_penalty": 0.5}
    first, second = chat(server, "Hello", n=2, max_tokens=12, logit_bias={"7": 5}, **options).choices
    wanted = "".join(server.model.chat(user("Hello"), 12, logit_bias={7: 5}, **options))
    assert first.message.content == wanted != second.message.content


def test_log_probabilities_spell_every_byte(server):
    entries = chat(server, "say:é", logprobs=True, top_logprobs=2, max_tokens=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é"
    assert [each.logprob for each in entries[0].top_logprobs] == pytest.approx([0, -30], abs=1e-6)


def test_prompts_are_continued_and_scored(server):
    prompts = [[5, 6, 7], [8, 9, 10]]
    wanted = server.model.generate(prompts, 2)
    scores = torch.tensor(server.model(wanted)).log_softmax(2)[:, :-1].gather(2, torch.tensor(wanted[:, 1:, None]))
    for new in 2, 0:
        reply = server.openai.completions.create(model="m", prompt=prompts, max_tokens=new, echo=True, logprobs=1)
        assert [each.text for each in reply.choices] == TOKENIZER.batch_decode(wanted[:, : 3 + new])
        found = [each.logprobs.token_logprobs for each in reply.choices]
        assert [row[0] for row in found] == [None, None] and reply.choices[0].logprobs.text_offset[:3] == [0, 1, 2]
        torch.testing.assert_close(torch.tensor([row[1:] for row in found]), scores[:, : 2 + new, 0])
    pieces = server.openai.completions.create(model="m", prompt="Hi", stream=True)
    wanted = TOKENIZER.decode(list(server.model.stream([TOKENIZER.encode("Hi")], 16)))
    assert "".join(piece.choices[0].text for piece in pieces) == wanted


def test_noise_parses_as_the_model_that_the_client_gave(server):
    reply = server.openai.chat.completions.parse(model="m", messages=user("Hello"), response_format=Owner)
    assert isinstance(reply.choices[0].message.parsed, Owner)


def test_reasoning_and_calls_are_parted_from_the_content(server):
    text = f"say:^think>\nhm\n^/think>\n\nSure.\n{CALL % 1}\n{CALL % 2}"
    (choice,) = chat(server, text, tools=TOOLS).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", "Sure.")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"a": 1}, {"a": 2}]
    assert choice.finish_reason == "tool_calls"
    (one,) = chat(server, text, tools=TOOLS, parallel_tool_calls=False).choices
    assert len(one.message.tool_calls) == 1 and one.finish_reason == "tool_calls"
    assert chat(server, text, tools=TOOLS, tool_choice="none").choices[0].message.content.endswith("</tool_call>")

    result = {"role": "tool", "tool_call_id": one.message.tool_calls[0].id, "content": [{"type": "text", "text": "3"}]}
    history = [*user("Hi"), one.message.model_dump(), result]
    sent = [
        *user("Hi"),
        {"role": "assistant", "content": "Sure.", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
    ]
    wanted = server.model.chat([*sent, {"role": "tool", "content": "3"}], 9, tools=TOOLS)
    assert chat(server, history, tools=TOOLS, max_tokens=9).choices[0].message.content == "".join(wanted)


def test_a_strict_tool_gets_only_arguments_of_its_schema(server):
    strict = [{"type": "function", "function": {**ADD, "strict": True}}]
    assert chat(server, f"say:{CALL % 1}", tools=strict).choices[0].message.tool_calls
    (wrong,) = chat(server, f"say:{CALL % 'true'}", tools=strict).choices
    assert not wrong.message.tool_calls and '{"a": true}' in wrong.message.content


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Owner"}}], ids=str)
def test_a_call_can_be_forced(server, choice):
    tools = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Owner)]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    (call,) = chat(server, "Hello", tools=tools, tool_choice=choice, extra_body=thinking).choices[0].message.tool_calls
    assert choice == "required" or call.function.name == "Owner"
    {"Pet": Pet, "Owner": Owner}[call.function.name].model_validate_json(call.function.arguments)


def test_clients_share_steps_and_get_what_they_would_alone(server):
    def ask(number):
        reply = server.openai.completions.create(
            model="m", prompt=[number, 1], max_tokens=200, extra_body={"ignore_eos": True}
        )
        return reply.choices[0].text

    before, steps = metric(server, "generated_tokens_total"), len(calls_of(server.model))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(ask, range(8)))
    assert max(len(set(rows)) for rows in calls_of(server.model)[steps:]) > 1
    alone = [server.model.generate(np.array([[number, 1]]), 200)[0, 2:] for number in range(8)]
    assert found == TOKENIZER.batch_decode(alone) and metric(server, "generated_tokens_total") - before == 1600


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("m").id] == ["m"]
    with pytest.raises(openai.NotFoundError, match="ask for 'm'"):
        server.openai.completions.create(model="other", prompt="Hi")


def test_no_stop_string_counts_before_min_tokens(server):
    assert chat(server, "say:a.b.c", stop=".", extra_body={"min_tokens": 2}).choices[0].message.content == "a.b"


def test_a_checkpoint_s_stop_strings_are_the_default_of_stop():
    with serving(parrot(TOKENIZER, defaults={"stop_strings": ["\na", "cd"]})) as server:
        assert chat(server, "say:abcdef").choices[0].message.content == "ab"
        assert chat(server, "say:abcdef", stop="f").choices[0].message.content == "abcde"


def test_offsets_are_those_of_an_echo_that_lacks_the_tokenizer_s_first_token():
    tokenizer = by_byte()
    first = tokenizers.processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 256)])
    tokenizer.backend_tokenizer.post_processor = first
    with serving(parrot(tokenizer)) as server:
        (choice,) = server.openai.completions.create(
            model="m", prompt="ab", max_tokens=1, echo=True, logprobs=0
        ).choices
    assert (choice.text[:2], choice.logprobs.text_offset) == ("ab", [0, 0, 1, 2])
