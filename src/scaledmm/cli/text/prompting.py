"""What the generate and chat commands share: their options, and an answer that streams to stdout."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from scaledmm.cli import common
from scaledmm.core import documents
from scaledmm.errors import InputError

_OPTIONS: tuple[str, ...] = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_strings")
_OPTIONS += ("repetition_penalty", "presence_penalty", "frequency_penalty")


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    common.add_model(parser)
    parser.set_defaults(limit=max_new_tokens)
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--template-option",
        metavar="NAME=VALUE",
        type=_variable,
        action="append",
        default=[],
        help="a variable of the chat template, such as enable_thinking=false; VALUE is JSON or plain text",
    )
    add("--max-new-tokens", metavar="N", type=int, help=f"(default: the checkpoint's, or else {max_new_tokens})")
    add("--temperature", metavar="T", type=float, help="sample at this temperature; 0 is greedy")
    add("--top-k", metavar="K", type=int, help="sample from the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="sample from the likeliest tokens that add up to P")
    add("--min-p", metavar="P", type=float, help="sample from the tokens at least P times as likely as the best")
    add("--repetition-penalty", metavar="R", type=float, help="above 1, discourages tokens that the text has")
    add("--presence-penalty", metavar="P", type=float, help="comes off the logit of each token that the answer has")
    add("--frequency-penalty", metavar="P", type=float, help="likewise, for each time that the answer has it")
    add("--json-schema", metavar="FILE", type=Path, help="hold each answer to this JSON schema")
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
        from scaledmm.runtime.llm.generation import Generation
        from scaledmm.runtime.translation.translator import decoder_of

        # What can be wrong with the request is found before the compile.
        options = {name: getattr(arguments, name) for name in _OPTIONS}
        options["json_schema"] = arguments.json_schema and documents.read_json(arguments.json_schema)
        Generation.of(options)
        choices = checkpoints.Choices.of(**common.choices(arguments))
        folder = common.checkpoint(arguments)
        if checkpoints.is_checkpoint(folder) and (task := choices.task or checkpoints.own_task(folder)) != "generation":
            raise InputError(f"{arguments.source} is for {task}; use embed or classify, or give --task generation")
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json, which text needs; save the model's tokenizer there")
        executable = checkpoints.executable(folder, arguments.target, choices, arguments.threads, arguments.device)
        self._decoder = decoder_of(executable)
        self._generation = self._decoder.generation(options, arguments.limit, for_text=True)
        self._system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self._template_options = dict(arguments.template_option)
        self._times: list[float] = []
        self.tokenizer = self._decoder.tokenizer

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.encode_chat([*self._system, *messages], self._template_options)

    def answer(self, prompt: list[int], pieces: list[str], continues: bool = False) -> None:
        """Prints the answer as it comes. `pieces` gets its text, so that an interrupt loses none of it."""
        import numpy as np

        from scaledmm.runtime.llm import results

        request = self._decoder.continuation(np.array(prompt, np.int64), self._generation)
        detokenizer = self._decoder.detokenizer(prompt if continues else ())
        with self._decoder.submitted([request]):
            for piece in results.text(request, self._timed(results.read(self._decoder, request)), detokenizer):
                pieces.append(piece)
                print(piece, end="", flush=True)
        print(flush=True)
        if request.finish_reason == "context":
            print(f"the context of {self._decoder.settings.context} tokens is full", file=sys.stderr)
        elif request.finish_reason == "length":
            print(f"the answer was cut at {len(request.tokens)} tokens; --max-new-tokens sets that", file=sys.stderr)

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
