"""The tools of one request: which calls are valid, and the grammar of a call that must be made."""

from __future__ import annotations

import json
from typing import Any

from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.text import grammars, templates
from scaledmm.serving import limits, protocol
from scaledmm.serving.chat import tool_calls
from scaledmm.serving.chat.tool_calls import Call
from scaledmm.serving.failures import Refusal


class Tools:
    def __init__(self, decoder: Decoder, body: protocol.Chatting) -> None:
        choice = body.tool_choice
        self.offered = [] if choice == "none" else body.tools
        self.template = decoder.tokenizer.template(with_tools=bool(self.offered))
        self.is_forced = choice not in ("auto", "none")
        functions = [tool.function for tool in self.offered]
        if isinstance(choice, protocol.Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if self.is_forced and not functions:
            raise Refusal("tool_choice asks for a tool that tools does not have; add it", param="tool_choice")
        self._parameters = {function.name: _schema(function) for function in functions}
        held = {each.name: _schema(each) for each in functions if each.strict or self.is_forced}
        if len(json.dumps(held)) > limits.SCHEMA_BYTES:
            raise Refusal(f"tools that are enforced may have {limits.SCHEMA_BYTES >> 10} KiB of schemas", param="tools")
        self.syntax = tool_calls.syntax_of(self.template) if self.offered and not self.is_forced else None
        if self.offered and "tools" not in templates.variables(self.template):
            raise Refusal("this model's chat template takes no tools; leave them out", param="tools")
        if self.offered and not (self.syntax or self.is_forced):
            raise Refusal("this model's way to write a call is not known; set tool_choice to required", param="tools")
        self._strict = {} if self.is_forced else {name: decoder.vocabulary.of_schema(x) for name, x in held.items()}

    @property
    def grammar(self) -> str:
        """Of one call, as JSON. Each schema stays a document of its own, so that its references hold."""
        heads = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in self._parameters)
        calls = (f'{head} {grammars.as_rule(x)} "}}"' for head, x in zip(heads, self._parameters.values(), strict=True))
        return f"start: {' | '.join(calls)}"

    def valid_calls(self, text: str) -> list[Call]:
        """None, unless all are valid."""
        try:
            calls = (self.syntax.read if self.syntax else tool_calls.read_json)(text, self._parameters)
            return calls if all(map(self._is_valid, calls)) else []
        except (ValueError, TypeError, RecursionError):
            return []

    def _is_valid(self, call: Call) -> bool:
        if not (isinstance(call.name, str) and call.name in self._parameters and isinstance(call.arguments, dict)):
            return False
        # A grammar has the properties in the schema's order.
        ordered = {key: None for key in self._parameters[call.name].get("properties", ()) if key in call.arguments}
        text = json.dumps(ordered | call.arguments, allow_nan=False, ensure_ascii=False)
        return call.name not in self._strict or self._strict[call.name].accepts(text)


def _schema(function: protocol.Function) -> dict[str, Any]:
    return {"type": "object", **(function.parameters or {"additionalProperties": False})}
