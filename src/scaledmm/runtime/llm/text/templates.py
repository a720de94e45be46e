"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from scaledmm.errors import InputError
from scaledmm.runtime.llm.options import unknown

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MARK = "SCALEDMM_CONTINUES_HERE"


def render(template: str, messages: object, special_tokens: Mapping[str, str], options: Mapping[str, Any]) -> str:
    """The prompt for the next answer. An option that the template does not read is refused."""
    conversation = [_normalised(message) for message in _objects("messages", messages)]
    if not conversation or not all("role" in message for message in conversation):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"tools", "documents"}:
        _objects(name, given[name])
    if continued := given.pop("continue_final_message", False):
        if given.get("add_generation_prompt"):
            raise InputError("continue_final_message and add_generation_prompt exclude each other; leave one out")
        conversation[-1] = _marked(conversation[-1], continued if isinstance(continued, str) else "content")
    compiled, read = _compiled(template)
    if unread := [name for name in given if name not in read | {"add_generation_prompt"}]:
        if unread[0] in ("tools", "documents"):
            raise InputError(f"this model's chat template takes no {unread[0]}; leave them out, or use another model")
        raise unknown(unread[0], read - {"messages", *special_tokens} | {"continue_final_message"})
    variables = {"add_generation_prompt": not continued, "tools": None, "documents": None, **special_tokens, **given}
    with _failures_explained():
        prompt = compiled.render(variables, messages=conversation)
    return _cut_at_the_mark(prompt) if continued else prompt


def variables(template: str) -> frozenset[str]:
    return _compiled(template)[1]


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> tuple[jinja2.Template, frozenset[str]]:
    environment = _sandbox()
    with _failures_explained():
        parsed = environment.parse(template)
        return environment.from_string(parsed), frozenset(jinja2.meta.find_undeclared_variables(parsed))


def _marked(message: dict[str, Any], field: str) -> dict[str, Any]:
    text = message.get(field)
    if isinstance(text, str):
        fields = message.keys() & _REASONING_FIELDS if field in _REASONING_FIELDS else [field]
        return message | dict.fromkeys(fields, f"{text}{_MARK} ")
    if isinstance(text, list | tuple) and text and isinstance(text[-1], Mapping):
        return message | {field: [*text[:-1], _marked(dict(text[-1]), "text")]}
    raise InputError(
        f"continue_final_message needs text in the last message's {field}; add it, or leave the option out"
    )


def _cut_at_the_mark(prompt: str) -> str:
    """A template that trims the space after the mark would have trimmed the message's own too."""
    start, found, rest = prompt.rpartition(_MARK)
    if not found:
        raise InputError("the chat template leaves out the last message, so continue_final_message cannot continue it")
    return start if rest.startswith(" ") else start.rstrip()


def _objects(name: str, given: object) -> list[Mapping[str, Any]]:
    if isinstance(given, (list, tuple)) and all(isinstance(item, Mapping) for item in given):
        return list(given)
    suggestion = "; transformers.utils.get_json_schema describes a function" if name == "tools" else ""
    raise InputError(f"{name} is {given!r:.80}, but must be a list of dicts{suggestion}")


def _normalised(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates differ in their name for an earlier answer's reasoning."""
    found = {key: value for key, value in message.items() if value is not None}
    reasoning = next((found[key] for key in _REASONING_FIELDS if key in found), None)
    return found if reasoning is None else {"thinking": reasoning, **found, "reasoning_content": reasoning}


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise whatever a Python expression can
        raise InputError(f"the chat template failed: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> jinja2.Environment:
    """The sandbox keeps a template away from Python's objects."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
