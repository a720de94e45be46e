"""Between text and tokens, without transformers, which takes seconds to import."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from scaledmm.core import documents
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.safetensors import Contents
from scaledmm.runtime.llm.text import templates
from scaledmm.runtime.llm.text.detokenizer import Detokenizer


class Tokenizer:
    """The tokenizer and the chat template in a compiled folder's files."""

    def __init__(self, files: Mapping[str, Contents]) -> None:
        if "tokenizer.json" not in files:
            raise InputError("the model has no tokenizer.json, which text needs; save its tokenizer in the checkpoint")
        text = _text(files, "tokenizer.json")
        try:
            self.core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the model's tokenizer.json is not a tokenizer: {error}") from None
        self.core.no_truncation()
        self.core.no_padding()
        config, older = (_fields(files, name) for name in ("tokenizer_config.json", "special_tokens_map.json"))
        self._special = _special_tokens(older) | _special_tokens(config)
        self.templates = _chat_templates(files, config)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.templates.get("default"))

    @property
    def stop_tokens(self) -> list[int]:
        name = self._special.get("eos_token", "")
        token = self.core.token_to_id(name) if _is_unicode(name) else None
        return [] if token is None else [token]

    @functools.cached_property
    def special_ids(self) -> set[int]:
        return {number for number, token in self.core.get_added_tokens_decoder().items() if token.special}

    @property
    def unknown_token(self) -> int | None:
        token: int | None = self.core.token_to_id(self._special.get("unk_token", ""))
        return token

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not _is_unicode(text):
            raise InputError("the prompt or the chat template is not valid UTF-8")
        return self.core.encode(text, add_special_tokens=add_special_tokens).ids

    def template(self, with_tools: bool) -> str:
        if not (
            template := self.templates.get("tool_use" if with_tools and "tool_use" in self.templates else "default")
        ):
            raise InputError("the model has no chat template; use an instruction-tuned one, or continue plain text")
        return template

    def render_chat(self, messages: object, options: Mapping[str, Any]) -> str:
        """The conversation, and then the start of the assistant's turn. `options` are the template's own."""
        return templates.render(self.template(options.get("tools") is not None), messages, self._special, options)

    def encode_chat(self, messages: object, options: Mapping[str, Any]) -> list[int]:
        return self.encode(self.render_chat(messages, options), add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.core.decode(tokens, skip_special_tokens=False)

    def detokenizer(self, continued: Sequence[int] = (), keeps_special: bool = True) -> Detokenizer:
        return Detokenizer(self.core, continued, () if keeps_special else self.special_ids)


def _text(files: Mapping[str, Contents], name: str) -> str:
    try:
        return str(files[name][:], "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"the model's {name} is not UTF-8 text") from None


def _fields(files: Mapping[str, Contents], name: str) -> Fields:
    return Fields(documents.parse_json(files[name][:], name) if name in files else {}, f"{name}: ")


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _special_tokens(config: Fields) -> dict[str, str]:
    return {
        name: token if isinstance(token, str) else config.child(name).get("content", str)
        for name, token in config.values.items()
        if name.endswith("_token") and isinstance(token, (str, dict))
    }


def _chat_templates(files: Mapping[str, Contents], config: Fields) -> dict[str, str]:
    if "chat_template.jinja" in files:
        return {"default": _text(files, "chat_template.jinja")}
    if isinstance(template := config.get("chat_template", str | tuple, default=[]), str):
        return {"default": template}
    named = [Fields(entry, f"{config.place}chat_template.") for entry in config.items("chat_template", dict, [])]
    return {entry.get("name", str): entry.get("template", str) for entry in named}
