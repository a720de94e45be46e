"""What the embed and classify commands share: a model, and lines of text for it."""

from __future__ import annotations

import argparse
import dataclasses
import io
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scaledmm.cli import common
from scaledmm.errors import InputError

_LINES_AT_ONCE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_model(parser)
    file = add("file", metavar="[FILE]", default="-", help="UTF-8 text, an input on each line (default: stdin)")
    file.required = False  # with nargs="?", Python 3.11 would not find it after an option
    add("--prompt-name", metavar="NAME", help="the checkpoint's prompt that goes before each text, such as query")
    add("--prompt", metavar="TEXT", help="another text that goes before each")


def model(arguments: argparse.Namespace, task: str) -> Any:
    """The command names the task, so any checkpoint that can do it will."""
    from scaledmm import checkpoints
    from scaledmm.runtime.artifact.folder import is_model
    from scaledmm.runtime.texts import models, settings

    choices = checkpoints.Choices.of(**common.choices(arguments))
    if not (choices.task or is_model(Path(arguments.source))):
        choices = dataclasses.replace(choices, task=task)
    where = arguments.threads, arguments.device, arguments.revision
    executable = checkpoints.executable(arguments.source, arguments.target, choices, *where)
    if (found := settings.of_folder(executable.folder)) is None or found.task != task:
        raise InputError(f"{arguments.source} was not compiled for {task}; compile its checkpoint with --task {task}")
    return models.of_executable(executable, found)


def opened(arguments: argparse.Namespace) -> io.TextIOWrapper:
    file = sys.stdin.buffer if arguments.file == "-" else Path(arguments.file).open("rb")  # noqa: SIM115
    return io.TextIOWrapper(file, "utf-8-sig")


def results(file: io.TextIOWrapper, compute: Callable[[list[str]], Any]) -> Iterator[Any]:
    """Of each group of lines."""
    from scaledmm.runtime.texts.tokens import BadInput

    first = 1
    for group in _groups(file):
        try:
            yield compute(group)
        except BadInput as error:
            index, fault = error.args
            raise InputError(f"line {first + index} of {file.name} {fault}") from None
        first += len(group)


def _groups(file: io.TextIOWrapper) -> Iterator[list[str]]:
    """A blank line is a text too, so that results keep in step with lines. A typed line is answered at once."""
    try:
        while lines := list(itertools.islice(file, 1 if file.isatty() else _LINES_AT_ONCE)):
            if any("\0" in line for line in lines):  # as UTF-16 without its mark has
                raise UnicodeError
            yield [line.removesuffix("\n") for line in lines]
    except UnicodeError:
        raise InputError(f"{file.name} is not UTF-8 text; save it again in that encoding") from None


def prompt(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"prompt_name": arguments.prompt_name, "prompt": arguments.prompt}


def shortest(row: Any) -> list[float]:
    """Float32 values, which print with no more digits than they have."""
    return [float(str(value)) for value in row]
