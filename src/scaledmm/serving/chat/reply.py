"""A reply to a conversation."""

from __future__ import annotations

import json
import secrets
import string
from typing import Any

import numpy as np

from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.text import templates
from scaledmm.serving import protocol, tokens
from scaledmm.serving.chat import parsers
from scaledmm.serving.chat.control_tokens import ControlTokens
from scaledmm.serving.chat.tool_calls import Call
from scaledmm.serving.chat.tools import Tools
from scaledmm.serving.choices import Choice, Piece, apart_from_stop_strings
from scaledmm.serving.failures import Refusal
from scaledmm.serving.replies import Document, Reply

# Clients know the reasoning by two names.
_FIELDS = {"content": ("content",), "reasoning": ("reasoning_content", "reasoning")}
_ID_LENGTH = 9  # Mistral's templates take no other


class Chat(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, decoder: Decoder, controls: ControlTokens, body: protocol.Chatting) -> None:
        if not decoder.tokenizer.templates:
            raise Refusal("this model has no chat template; send a prompt to /v1/completions", param="messages")
        self._decoder, self._body, tools = decoder, body, Tools(decoder, body)
        generation, stop_strings = apart_from_stop_strings(decoder.generation(_options(body), None, for_text=True))
        if tools.is_forced and body.continue_final_message:
            raise Refusal("a call cannot continue a message; leave continue_final_message out", param="tool_choice")
        if generation.json_schema is not None and tools.offered:
            raise Refusal(
                "an answer that is held to a schema cannot call tools; set tool_choice to none", param="tools"
            )
        messages = [_message(message, tools.template) for message in body.messages]
        text, prompt = controls.prompt(
            messages, _template_options(body, tools), lambda text: tokens.refuse_long_text(decoder, text)
        )
        self._parsers = [parsers.parser(tools.template, text, tools.syntax, tools.valid_calls) for _ in range(body.n)]
        ending = ""
        for parser in self._parsers:
            if body.continue_final_message:
                parser.continue_content()
            elif tools.is_forced or generation.json_schema is not None:
                ending = parser.skip_to("calls" if tools.is_forced else "content")
        prompt += decoder.tokenizer.encode(ending, add_special_tokens=False)
        tokens.refuse_long_prompt(decoder, prompt, generation.max_new_tokens)
        choices = []
        for number in range(body.n):
            constraint = decoder.vocabulary.of_grammar(tools.grammar) if tools.is_forced else None
            request = decoder.continuation(np.array(prompt, np.int64), generation, number, constraint=constraint)
            detokenizer = decoder.detokenizer(prompt if body.continue_final_message else ())
            choices.append(Choice(number, request, detokenizer, stop_strings))
        self._calls: dict[int, int] = {}  # how many each choice that has begun has made
        super().__init__(body, choices, len(prompt))

    def chunks(self, choice: Choice, piece: Piece) -> list[Document]:
        deltas: list[Document] = [] if choice.index in self._calls else [{"role": "assistant", "content": ""}]
        count = self._calls.get(choice.index, 0)
        for part in self._parsers[choice.index].parts(piece.text, is_last=piece.finish_reason is not None):
            if not isinstance(part, Call):
                deltas.append(dict.fromkeys(_FIELDS[part[0]], part[1]))
                continue
            deltas.append({"tool_calls": [{"index": count, **_call(part)}]})
            count += 1
            if not self._body.parallel_tool_calls:
                choice.finish("stop")
                break
        self._calls[choice.index] = count
        if count and choice.finish_reason == "stop":
            choice.finish("tool_calls")
        logprobs = [self._logprobs(choice, index) for index in piece.tokens] if self._body.logprobs else []
        if choice.finish_reason or (logprobs and not deltas):
            deltas.append({})
        chunks: list[Document] = [
            {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if logprobs:
            chunks[0]["logprobs"] = {"content": logprobs}
        if choice.finish_reason:
            chunks[-1]["finish_reason"] = choice.finish_reason
        return chunks

    def joined(self, chunks: list[Document]) -> Document:
        deltas = [chunk["delta"] for chunk in chunks]
        texts = {name: "".join(x.get(name, "") for x in deltas) for names in _FIELDS.values() for name in names}
        message: Document = {"role": "assistant", "content": "", **{name: x for name, x in texts.items() if x}}
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message["content"] = message["content"] or None
        entries = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
        logprobs = {"content": entries} if self._body.logprobs else None
        return {
            **{key: chunks[-1][key] for key in ("index", "finish_reason")},
            "message": message,
            "logprobs": logprobs,
        }

    def _logprobs(self, choice: Choice, index: int) -> Document:
        def entry(token: int, logprob: float) -> Document:
            text, raw = tokens.spelling(self._decoder, token)
            return {"token": text, "logprob": tokens.finite(logprob), "bytes": list(raw)}

        chosen, top = choice.request.logprobs[index]
        return entry(int(choice.request.tokens[index]), chosen) | {"top_logprobs": [entry(*x) for x in top.items()]}


def _options(body: protocol.Chatting) -> dict[str, Any]:
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return body.options() | {"max_new_tokens": limit, "top_logprobs": body.top_logprobs if body.logprobs else None}


def _template_options(body: protocol.Chatting, tools: Tools) -> dict[str, Any]:
    read = templates.variables(tools.template)
    if refused := [name for name in body.chat_template_kwargs if name not in read - {"messages", "tools"}]:
        message = f"this model's chat template has no option {refused[0]:.80}; leave it out"
        raise Refusal(message, param="chat_template_kwargs")
    effort: dict[str, Any] = {"reasoning_effort": body.reasoning_effort}
    effort |= {"enable_thinking": False} if body.reasoning_effort == "none" else {}
    effort = {name: value for name, value in effort.items() if name in read}
    if body.reasoning_effort is not None and not effort:
        raise Refusal("this model has no such reasoning_effort; leave it out", param="reasoning_effort")
    return {
        "tools": [tool.model_dump(exclude_none=True) for tool in tools.offered] or None,
        "continue_final_message": body.continue_final_message,
        "add_generation_prompt": body.add_generation_prompt,
        **effort,
        **body.chat_template_kwargs,
    }


def _message(message: protocol.Message, template: str) -> dict[str, Any]:
    """As transformers' templates expect it: with one text, and with a call's arguments as an object."""
    found = message.model_dump(exclude={"annotations", "parsed", "tool_calls"}, exclude_none=True)
    if not isinstance(message.content, str):
        found["content"] = "\n".join(part.text for part in message.content)
    if message.role == "developer" and "developer" not in template:
        found["role"] = "system"
    for call in message.tool_calls:
        try:
            arguments = protocol.shallow(json.loads(call.function.arguments or "{}"))
        except (ValueError, RecursionError) as error:
            fault = f"the arguments of the tool call {call.id:.80} are not valid JSON: {error}"
            raise Refusal(fault, param="messages") from None
        function = {"name": call.function.name, "arguments": arguments}
        found.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return found


def _call(call: Call) -> Document:
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": identifier, "type": "function", "function": function}
