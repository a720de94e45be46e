"""Hold a conversation with a Hugging Face checkpoint, or with a folder compiled from one.

Each line of stdin is a message, and each answer streams to stdout. Ctrl-C stops an answer, /clear forgets the
conversation, and Ctrl-D ends it. The checkpoint's generation_config.json gives the defaults.

Example:
  scaledmm chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize fp8 --system "Answer in one sentence."
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

from scaledmm.cli.text import prompting
from scaledmm.errors import InputError

_CLEAR = "/clear"
_CHANNEL, _FINAL_CHANNEL = "<|channel|>", "<|channel|>final<|message|>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompting.add_arguments(parser, max_new_tokens=4096)


def run(arguments: argparse.Namespace) -> int:
    speaker = prompting.Speaker(arguments)
    speaker.encode_chat([{"role": "user", "content": "Hello"}])  # a bad template or option shows before anyone types
    history: list[dict[str, str]] = []
    for line in _lines():
        if line.strip() == _CLEAR:
            history = []
            continue
        try:
            history = _with_answer(speaker, [*history, {"role": "user", "content": line}])
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"{error}, or start again with {_CLEAR}", file=sys.stderr)
    return 0


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives `input` its line editing)

        print(f"Ctrl-C stops an answer, {_CLEAR} starts again, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            line = input("> " * interactive).removeprefix("\ufeff").rstrip("\r")
        except EOFError:
            print(end="\n" * interactive)
            return
        except UnicodeDecodeError:
            raise InputError(f"stdin is not {sys.stdin.encoding} text; save it again in that encoding") from None
        if line.strip():
            yield line


def _with_answer(speaker: prompting.Speaker, messages: list[dict[str, str]]) -> list[dict[str, str]]:
    pieces: list[str] = []
    try:
        speaker.answer(speaker.encode_chat(messages), pieces)
    except KeyboardInterrupt:
        print(flush=True)
    return [*messages, {"role": "assistant", "content": _without_channels("".join(pieces))}]


def _without_channels(answer: str) -> str:
    """gpt-oss reasons in one channel and answers in another. Its template takes back only the answer."""
    return answer.partition(_FINAL_CHANNEL)[2] if _CHANNEL in answer else answer
