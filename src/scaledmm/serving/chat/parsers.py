"""Parts an answer into its reasoning, its content and its calls of tools, as its text comes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Literal

from scaledmm.serving import markers
from scaledmm.serving.chat.tool_calls import Call, CallSyntax

Section = Literal["start", "reasoning", "content", "calls"]
Part = tuple[Section, str] | Call
ReadCalls = Callable[[str], list[Call]]  # none if the text is not wholly valid calls

_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_WHOLE_ANSWER_CALLS = ("{", "<|python_tag|>")


class Parser:
    """The space beside a marker is dropped. Any other text comes out, and a call that is not valid does as content."""

    def __init__(self, template: str, prompt: str, syntax: CallSyntax | None, read_calls: ReadCalls) -> None:
        self._reasoning = next((pair for pair in _REASONING if pair[1] in template), None)
        self._syntax, self._read_calls = syntax, read_calls
        thinks = self._reasoning is not None and prompt.rstrip().endswith(self._reasoning[0])
        self._section: Section = "reasoning" if thinks else "start"
        self._pending, self._after_marker = "", thinks
        self._opening, self._call_text = "", ""

    def skip_to(self, section: Section) -> str:
        """For an answer that is all one section. Gives the text with which the prompt must then end."""
        closing = f"{self._reasoning[1]}\n\n" if self._reasoning and self._section == "reasoning" else ""
        self._section, self._syntax, self._after_marker = section, None, False
        return closing

    def continue_content(self) -> None:
        if self._section == "start":
            self._section = "content"

    def parts(self, text: str, is_last: bool) -> Iterator[Part]:
        self._pending += text
        while True:
            if self._after_marker:
                self._pending = self._pending.lstrip()
                self._after_marker = not self._pending
            exits = self._exits()
            before, marker, rest = markers.split(self._pending, exits)
            if self._is_past_the_start(before):
                self._section = "content"
            elif marker is None:
                ready = self._pending if is_last else before.rstrip() if exits else before
                self._pending = self._pending[len(ready) :]
                yield from self._take(ready)
                break
            else:
                self._pending = rest
                yield from self._take(before.rstrip())
                yield from self._cross(marker, exits[marker])
        if is_last:
            yield from self._cross("", "content")

    def _is_past_the_start(self, text: str) -> bool:
        return self._section == "start" and bool(text.strip())

    def _exits(self) -> dict[str, Section]:
        """The markers that end this section, each with the section after it."""
        syntax, exits = self._syntax, dict[str, Section]()
        if self._reasoning and self._section == "start":
            exits[self._reasoning[0]] = "reasoning"
        if self._reasoning and self._section == "reasoning":
            exits[self._reasoning[1]] = "start"
        elif syntax and self._section == "calls":
            exits |= {syntax.closing: "content"} if syntax.closing else {}
        elif syntax and syntax.opening:
            exits[syntax.opening] = "calls"
        elif syntax and self._section == "start":
            exits |= dict.fromkeys(_WHOLE_ANSWER_CALLS, "calls")
        return exits

    def _take(self, text: str) -> Iterator[Part]:
        if self._section == "calls":
            self._call_text += text
        elif text:
            yield "reasoning" if self._section == "reasoning" else "content", text

    def _cross(self, marker: str, section: Section) -> Iterator[Part]:
        if self._section == "calls" and (whole := self._opening + self._call_text + marker):
            yield from (calls := self._read_calls(self._call_text))
            if not calls:
                yield "content", whole
        is_own_text = marker in _WHOLE_ANSWER_CALLS
        self._opening, self._call_text = ("", marker) if is_own_text else (marker, "")
        self._section, self._after_marker = section, not is_own_text


class HarmonyParser(Parser):
    """gpt-oss writes messages, each with a header that names its channel, and perhaps a tool."""

    def __init__(self, template: str, prompt: str, syntax: CallSyntax | None, read_calls: ReadCalls) -> None:
        super().__init__(template, prompt, syntax, read_calls)
        self._header = ""

    def skip_to(self, section: Section) -> str:
        super().skip_to(section)
        return "<|channel|>final<|message|>"

    def _is_past_the_start(self, text: str) -> bool:
        return False

    def _exits(self) -> dict[str, Section]:
        if self._section == "start":
            return {"<|message|>": "content"}
        return dict.fromkeys(("<|end|>", "<|call|>", "<|return|>"), "start")

    def _take(self, text: str) -> Iterator[Part]:
        if self._section == "start":
            self._header += text
        else:
            yield from super()._take(text)

    def _cross(self, marker: str, section: Section) -> Iterator[Part]:
        header, self._header = self._header, ""
        if self._section != "start":
            yield from super()._cross("", section)
        elif not marker:
            if header and "<|" not in header:  # so it is no header
                yield "content", header
        elif re.search(r"\bto=", header):
            self._section, self._call_text = "calls", header + marker
        else:
            self._section = "reasoning" if "analysis" in header else "content"


def parser(template: str, prompt: str, syntax: CallSyntax | None, read_calls: ReadCalls) -> Parser:
    return (HarmonyParser if "<|channel|>" in template else Parser)(template, prompt, syntax, read_calls)
