"""Between text and tokens, without transformers, which takes seconds to import."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers
from tokenizers.decoders import DecodeStream

from scaledmm.core.fields import Fields, read_text
from scaledmm.errors import InputError

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    """The tokenizer and the chat template of a checkpoint, or of a folder compiled from one."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{folder} has no tokenizer.json, which text needs; save the model's tokenizer there")
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = Fields.read(folder / "tokenizer_config.json", optional=True)
        older = Fields.read(folder / "special_tokens_map.json", optional=True)
        self._special = _special_tokens(older) | _special_tokens(config)
        self._template = _chat_template(folder, config)

    @property
    def stop_tokens(self) -> set[int]:
        name = self._special.get("eos_token", "")
        token = self._tokenizer.token_to_id(name) if _is_unicode(name) else None
        return set() if token is None else {token}

    def encode(self, prompt: str, chat: bool = True) -> list[int]:
        """The prompt as a user's turn if there is a chat template and `chat` is set, and otherwise as it is."""
        template = self._template if chat else None
        text = self._render(template, prompt) if template else prompt
        if not _is_unicode(text):
            raise InputError("the prompt or the chat template is not valid UTF-8")
        return self._tokenizer.encode(text, add_special_tokens=not template).ids

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` as they come. A character that spans tokens is held back until it is whole."""
        decoder = DecodeStream(ids=prompt, skip_special_tokens=True)
        for token in tokens:
            if piece := decoder.step(self._tokenizer, token):
                yield piece

    def _render(self, template: str, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        try:
            compiled = _sandbox().from_string(template)
            return compiled.render(messages=messages, add_generation_prompt=True, tools=None, **self._special)
        except Exception as error:  # a template can raise whatever a Python expression can
            raise InputError(f"the chat template failed: {error}; --raw sends the prompt without it") from None


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _special_tokens(config: Fields) -> dict[str, str]:
    found = {name: config.get(name, str, dict, default=None) for name in _SPECIAL_TOKENS}
    return {
        name: token if isinstance(token, str) else config.child(name).get("content", str)
        for name, token in found.items()
        if token is not None
    }


def _chat_template(folder: Path, config: Fields) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    template = config.get("chat_template", str, list, default=None)
    if not isinstance(template, list):
        return template
    named = [Fields(entry, f"{config.place}chat_template.") for entry in config.items("chat_template", dict)]
    return next((entry.get("template", str) for entry in named if entry.get("name", str) == "default"), None)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> jinja2.Environment:
    """What chat templates expect of transformers. The sandbox keeps a template away from Python's objects."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
