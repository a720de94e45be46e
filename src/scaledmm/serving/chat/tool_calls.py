"""How each family of models writes a call of a tool. A reader raises ValueError for a text that is none."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Parameters = Mapping[str, Mapping[str, Any]]  # the schema of each tool's, by its name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


Reader = Callable[[str, Parameters], list[Call]]


class CallSyntax(NamedTuple):
    sign: str  # in the chat templates of the models that use it
    opening: str | None  # None if the calls are the whole answer
    closing: str | None  # None if they go on to its end
    read: Reader


def read_json(text: str, _: Parameters) -> list[Call]:
    """Objects of a name and arguments, in a list or one after another."""
    found, text = [], text.removeprefix("<|python_tag|>")
    while text := text.lstrip("; \n"):
        value, end = json.JSONDecoder().raw_decode(text)
        found += value if isinstance(value, list) else [value]
        text = text[end:]
    if not all(isinstance(each, dict) for each in found):
        raise ValueError
    return [Call(each.get("name"), each.get("arguments", each.get("parameters", {}))) for each in found]


def _named_json(call: str) -> Reader:
    """`call` matches a name and then its arguments."""

    def read(text: str, _: Parameters) -> list[Call]:
        return [Call(name.strip(), json.loads(arguments)) for name, arguments in re.findall(call, text, re.DOTALL)]

    return read


def _tagged(call: str, argument: str) -> Reader:
    """`call` matches a name and then its arguments, and `argument` a name and a value. Strings have no quotes."""

    def read(text: str, tools: Parameters) -> list[Call]:
        calls = []
        for name, body in re.findall(call, text, re.DOTALL):
            properties = tools.get(name := name.strip(), {}).get("properties")
            schemas = properties if isinstance(properties, dict) else {}
            pairs = re.findall(argument, body, re.DOTALL)
            calls.append(Call(name, {key: _typed(value, schemas.get(key)) for key, value in pairs}))
        return calls

    return read


def _typed(text: str, schema: Any) -> Any:
    """Templates write Python's spelling of a constant."""
    kinds = _kinds(schema)
    with contextlib.suppress(ValueError):
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        if "string" not in kinds or (value is None and "null" in kinds):
            return value
    return text


def _kinds(schema: Any) -> list[Any]:
    if isinstance(schema, list):
        return [kind for each in schema for kind in _kinds(each)]
    return _kinds([schema.get(key) for key in ("type", "anyOf", "oneOf")]) if isinstance(schema, dict) else [schema]


def _read_mistral(text: str, tools: Parameters) -> list[Call]:
    named = _named_json(r"([^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*?)(?:\[TOOL_CALLS\]|\Z)")
    return (read_json if text.lstrip().startswith("[") else named)(text, tools)


def _read_gemma(text: str, _: Parameters) -> list[Call]:
    """It is JSON, but for its quotes and its bare keys."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    parts = (brace + rest).split('<|"|>')
    parts[::2] = [re.sub(r"([{,])\s*([^{}\[\],:\s][^{}\[\],:]*):", r'\1"\2":', part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [Call(name, json.loads("".join(parts)))]


def _deepseek(text: str) -> str:
    """Its tokens have wide bars, and low blocks for spaces."""
    return text.replace("!", "\uff5c").replace("~", "\u2581")


_read_dsml = _tagged(
    _deepseek(r'<!DSML!invoke name="(.*?)">(.*?)</!DSML!invoke>'),
    _deepseek(r'<!DSML!parameter name="(.*?)"[^>]*>(.*?)</!DSML!parameter>'),
)
# The first whose sign a template has is its own.
SYNTAXES = {
    "Qwen3.5": CallSyntax(
        "<function=",
        "<tool_call>",
        "</tool_call>",
        _tagged(r"<function=(.*?)>(.*?)</function>", r"<parameter=(.*?)>\n?(.*?)\n?</parameter>"),
    ),
    "GLM": CallSyntax(
        "<arg_key>",
        "<tool_call>",
        "</tool_call>",
        _tagged(r"\A([^<]+)(.*)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "Hermes": CallSyntax("<tool_call>", "<tool_call>", "</tool_call>", read_json),
    "MiniMax": CallSyntax(
        "<minimax:tool_call>",
        "<minimax:tool_call>",
        "</minimax:tool_call>",
        _tagged(r'<invoke name="(.*?)">(.*?)</invoke>', r'<parameter name="(.*?)">(.*?)</parameter>'),
    ),
    "Mistral": CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]", None, _read_mistral),
    "Gemma 4": CallSyntax("<|tool_call>", "<|tool_call>", "<tool_call|>", _read_gemma),
    "Kimi": CallSyntax(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        _named_json(r"functions\.([^<]*):\d+\s*<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>"),
    ),
    "DeepSeek-V3.2": CallSyntax(
        "function_calls>", *_deepseek("<!DSML!function_calls> </!DSML!function_calls>").partition(" ")[::2], _read_dsml
    ),
    "DeepSeek-V4": CallSyntax(
        "DSML", *_deepseek("<!DSML!tool_calls> </!DSML!tool_calls>").partition(" ")[::2], _read_dsml
    ),
    "DeepSeek-V3": CallSyntax(
        _deepseek("<!tool~calls~begin!>"),
        _deepseek("<!tool~calls~begin!>"),
        _deepseek("<!tool~calls~end!>"),
        _named_json(
            _deepseek(r"call~begin!>(?:function<!tool~sep!>)?([^<\n]+)(?:<!tool~sep!>|\n```json)(.*?)`*<!tool~call~end")
        ),
    ),
    "gpt-oss": CallSyntax("<|channel|>", None, None, _named_json(r"to=functions\.([^\s<]+).*?<\|message\|>(.*)")),
    "Llama 3": CallSyntax("<|start_header_id|>", None, None, read_json),
}


def syntax_of(template: str) -> CallSyntax | None:
    return next((syntax for syntax in SYNTAXES.values() if syntax.sign in template), None)
