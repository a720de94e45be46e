"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from scaledmm.errors import InputError

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def render(template: str, messages: object, special_tokens: Mapping[str, str], options: Mapping[str, Any]) -> str:
    """The prompt for the next answer. An option that the template does not read is refused."""
    conversation = [_normalised(message) for message in _objects("messages", messages)]
    if not conversation or not all("role" in message for message in conversation):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for name in "tools", "documents":
        if options.get(name) is not None:
            _objects(name, options[name])
    environment = _sandbox()
    with _failures_explained():
        parsed = environment.parse(template)
        read = jinja2.meta.find_undeclared_variables(parsed)
    if unread := [name for name, value in options.items() if name not in read and value is not None]:
        known = ", ".join(sorted(read - {"messages", *special_tokens}))
        raise InputError(f"{unread[0]} is no option for generating, and this chat template reads only: {known}")
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens, **options}
    with _failures_explained():
        return environment.from_string(parsed).render(variables, messages=conversation)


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
