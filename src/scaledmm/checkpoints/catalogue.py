"""The one table of tasks, and the way from a checkpoint's files to its row."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from scaledmm.checkpoints import compiling, saving, saving_whole
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.models import whole
from scaledmm.checkpoints.tasks import generation, texts, translation
from scaledmm.checkpoints.tasks.detection import CLASSIFICATION, EMBEDDING, GENERATION, own_task
from scaledmm.core.fields import Fields
from scaledmm.core.options import Options
from scaledmm.core.progress import compile_stage
from scaledmm.core.signature import MAIN
from scaledmm.driver import pipeline
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer.graphs.trace import Trace
from scaledmm.runtime.artifact import staging

Program = tuple[dict[str, Trace], dict[str, bytes]]  # functions, and the files that go beside them
TRANSLATION = "translation"  # generation, by an encoder-decoder
_STATIC_TOKENS = 128


@dataclass(frozen=True)
class Task:
    """Each function takes a checkpoint's folder first."""

    what: str
    refused: tuple[str, ...]  # the choices that mean nothing for it
    check_config: Callable[[Path, str | None], None]  # with the recipe; it needs no weight
    compile: Callable[[Path, Path, Options, Choices], None]
    trace: Callable[[Path, Choices, bool], Trace]  # one function that eager can run too, perhaps of static sizes
    fixed_steps: Callable[[Path, Choices, int | None, str | None], Program]  # for TOSA, by its tokens and its name
    module: Callable[[Path, Choices], torch.nn.Module]  # whose layers run in eager, and have the original's names
    save: Callable[[Path, Path, Choices], None]  # as a quantised checkpoint


def _compile(
    make: Callable[[Path, Choices], Program], folder: Path, output: Path, options: Options, choices: Choices
) -> None:
    staging.check_destination(output)
    with compile_stage("tracing"):
        traces, contents = make(folder, choices)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = {name: Path(scratch, name) for name in contents}
        for name, path in files.items():
            path.write_bytes(contents[name])
        options = dataclasses.replace(options, verify_passes=False)
        pipeline.build(pipeline.read(traces, options), options, output, files)


def _of_texts(name: str, what: str) -> Task:
    def make(folder: Path, choices: Choices) -> Program:
        found, files = texts.program(name, folder, choices)
        return {MAIN: found}, files

    def trace(folder: Path, choices: Choices, fixed: bool) -> Trace:
        return texts.program(name, folder, choices, (choices.context or _STATIC_TOKENS) if fixed else None)[0]

    def fixed_steps(folder: Path, choices: Choices, prefill: int | None, function: str | None) -> Program:
        if prefill is not None or function not in (None, MAIN):
            raise InputError(f"{what} has one function, main, and no prefill; --context gives it its tokens")
        return {MAIN: trace(folder, choices, True)}, {}

    def module(folder: Path, choices: Choices) -> Any:
        return texts.quantised(texts.original(name, folder, choices), choices).module.whole

    check, compile = functools.partial(texts.check_config, name), functools.partial(_compile, make)
    save = functools.partial(saving_whole.save, module)
    return Task(what, ("rows", "head"), check, compile, trace, fixed_steps, module, save)


def _compile_translation(folder: Path, output: Path, options: Options, choices: Choices) -> None:
    _compile(translation.program, folder, output, generation.with_decode_entry(options), choices)


def _has_no_tosa() -> NoReturn:
    raise UnsupportedProgramError("an encoder-decoder's caches have no TOSA; --matmuls-only writes its matmuls")


def _translator(folder: Path, choices: Choices) -> torch.nn.Module:
    module: torch.nn.Module = translation.built(folder, choices).model
    return module


def _language_model(folder: Path, choices: Choices) -> torch.nn.Module:
    without_cache = dataclasses.replace(choices, context=2, rows=1)
    return compiling.assembled(folder, without_cache).filled(lambda tensor: tensor.load())


TASKS = {
    GENERATION: Task(
        "a causal language model",
        (),
        compiling.check_config,
        compiling.compile,
        compiling.trace,
        compiling.fixed_steps,
        _language_model,
        saving.save,
    ),
    TRANSLATION: Task(
        "an encoder-decoder",
        (),
        whole.check_config,
        _compile_translation,
        lambda folder, choices, fixed: _has_no_tosa() if fixed else translation.trace(folder, choices),
        lambda *_: _has_no_tosa(),
        _translator,
        functools.partial(saving_whole.save, _translator),
    ),
    EMBEDDING: _of_texts(EMBEDDING, "an embedding model"),
    CLASSIFICATION: _of_texts(CLASSIFICATION, "a classifier"),
}


def task_of(folder: Path, choices: Choices) -> Task:
    name = choices.task or own_task(folder)
    if name == GENERATION and translation.is_encoder_decoder(Fields.read(folder / "config.json")):
        name = TRANSLATION
    task = TASKS[name]
    if given := [name for name in task.refused if getattr(choices, name) is not None]:
        raise InputError(f"{folder} is {task.what}, for which {given[0]} means nothing; leave it out")
    return task
