"""What the generate and chat commands share: their options, and an answer that streams to stdout."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from scaledmm.cli import common
from scaledmm.errors import InputError
from scaledmm.quantisation.conversions import CONVERSIONS

_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop_strings")


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT|MODEL", help="a folder or a hub id")
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--template-option",
        metavar="NAME=VALUE",
        type=_variable,
        action="append",
        default=[],
        help="a variable of the chat template, such as enable_thinking=false; VALUE is JSON or plain text",
    )
    add(
        "--quantize",
        metavar="RECIPE",
        help=f"quantise an ordinary checkpoint: {', '.join(CONVERSIONS)}",
    )
    common.add_widths(parser)
    common.add_revision(parser)
    common.add_cache(parser)
    add("--target", help="a name that `scaledmm targets` lists (default: this CPU)")
    add("--threads", metavar="N", type=int, help="CPU threads (default: one a core)")
    add("--device", metavar="N", help="the index of the GPU to run on (default: 0)")
    add("--max-new-tokens", metavar="N", type=int, default=max_new_tokens, help="(default: %(default)s)")
    add("--temperature", metavar="T", type=float, help="sample at this temperature")
    add("--top-k", metavar="K", type=int, help="sample from the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="sample from the likeliest tokens that add up to P")
    add("--min-p", metavar="P", type=float, help="sample from the tokens at least P times as likely as the best")
    add("--repetition-penalty", metavar="R", type=float, help="above 1, discourages tokens that the text has")
    add("--seed", metavar="N", type=int, help="make sampling repeatable")
    add("--stop", metavar="TEXT", dest="stop_strings", action="append", help="end an answer with this text")


def _variable(argument: str) -> tuple[str, Any]:
    name, equals, text = argument.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{argument!r} is not of the form NAME=VALUE")
    try:  # as text, Python's spelling of false would count as true
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return name, text


class Speaker:
    """The model that a command names, with the command's options."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from scaledmm import checkpoints
        from scaledmm.runtime.llm import settings
        from scaledmm.runtime.llm.generation import Generation
        from scaledmm.runtime.llm.language_model import LanguageModel
        from scaledmm.runtime.llm.text import Tokenizer

        # What can be wrong with the request is found before the compile.
        self._limit, self._options = arguments.max_new_tokens, {name: getattr(arguments, name) for name in _OPTIONS}
        Generation.of(self._limit, [], **self._options)
        choices = checkpoints.Choices.of(**common.choices(arguments))
        folder = common.checkpoint(arguments)
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json, which text needs; save the model's tokenizer there")
        executable = checkpoints.executable(folder, arguments.target, choices, arguments.threads, arguments.device)
        self._model, self._settings = LanguageModel(executable), settings.of_folder(executable.folder)
        self._system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self._template_options = dict(arguments.template_option)
        self._times: list[float] = []
        self.tokenizer = Tokenizer(executable.folder.contents)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.encode_chat([*self._system, *messages], self._template_options)

    def answer(self, prompt: list[int], pieces: list[str]) -> None:
        """Prints the answer as it comes. `pieces` gets its text, so that an interrupt loses none of it."""
        stops = [*self._settings.stop_tokens, *self.tokenizer.stop_tokens]
        tokens = self._model.stream([prompt], self._limit, **self._options, eos_token_id=stops)
        for piece in self.tokenizer.stream(prompt, (token for token in self._timed(tokens) if token not in stops)):
            pieces.append(piece)
            print(piece, end="", flush=True)
        print(flush=True)
        if len(prompt) + len(self._times) - 1 == self._settings.context:
            print(f"the context of {self._settings.context} tokens is full", file=sys.stderr)

    def speeds(self, prompt: int) -> str:
        """Of the last answer. The first token's time is the prompt's."""
        times, count = self._times, len(self._times) - 1
        prefill = f" at {prompt / (times[1] - times[0]):.1f} tokens/s" if count else ""
        decode = f" at {(count - 1) / (times[-1] - times[1]):.1f} tokens/s" if count > 1 else ""
        return f"prompt: {prompt} tokens{prefill}; generated: {count} tokens{decode}"

    def _timed(self, tokens: Iterable[int]) -> Iterator[int]:
        self._times = [time.perf_counter()]
        for token in tokens:
            self._times.append(time.perf_counter())
            yield token
