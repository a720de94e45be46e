"""Hugging Face checkpoints as compiled models. Only a compile imports torch and transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaledmm import patches, runtime, targets
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.files import sources
from scaledmm.checkpoints.files.sources import Source, is_checkpoint
from scaledmm.checkpoints.tasks.detection import own_task
from scaledmm.core.garbage import full_collections_deferred
from scaledmm.core.options import Options
from scaledmm.driver import cache
from scaledmm.errors import InputError
from scaledmm.runtime import loading, opening, workers
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings

if TYPE_CHECKING:
    import torch

    from scaledmm.checkpoints.catalogue import Task
    from scaledmm.importer.graphs.trace import Trace

__all__ = [
    "Choices",
    "compile_to",
    "executable",
    "fixed_steps",
    "from_pretrained",
    "is_checkpoint",
    "locate",
    "own_task",
    "quantize_to",
    "traced",
]


def from_pretrained(
    folder_or_hub_id: Source,
    target: str | None = "cpu",
    quantize: str | None = None,
    dtype: torch.dtype | str | None = None,
    threads: int | None = None,
    *,
    device: int | str | None = None,
    revision: str | None = None,
    context: int | None = None,
    rows: int | None = None,
    activations: str | None = None,
    head: str | None = None,
    tuning: Source | None = None,
    calibration: str | Iterable[str | Iterable[int] | tuple[str, str]] | None = None,
    skip: Iterable[str] = (),
    layers: Mapping[str, str] | None = None,
    task: str | None = None,
) -> Any:
    """Compiles a checkpoint, with its weights still packed. Compiles are cached.

    The model has `generate`, `embed` or `classify`, as the checkpoint's files say what it is for.

    Args:
        folder_or_hub_id: An FP8, NVFP4, MXFP4, MXFP8 or ordinary checkpoint. None of its code runs.
        target: A name that `scaledmm targets` lists.
        quantize: For an ordinary checkpoint, a recipe such as "mxint8a8", "mxfp6a8", "nvfp4a8", "fp8" or "mxfp8". The
            routers, the embedding and the head stay as they are.
        dtype: The type of the activations and the KV cache: float32, bfloat16 or float16. By default, a causal
            language model's own, and float32 for any other.
        threads: How many CPU threads a call may use. By default, all.
        device: The index of the GPU to run on, by default 0.
        revision: The branch, tag or commit of a hub id. By default, its main branch.
        context: The most tokens in one sequence. By default the model's own, as far as 4 GiB of cache holds it.
        rows: How many sequences the cache holds, and so how many decode together. By default, up to 8 as they fit.
        activations: "int8" rounds the activations of a checkpoint's 4-bit linears to that, in place of its own choice.
        head: "int8" rounds the weight of the output head to that, and a tied embedding with it.
        tuning: The table of tiles that the GPU check wrote for this target.
        calibration: Texts on which `quantize` rounds each layer to keep its output, or "self" to have the model
            sample them.
        skip: The names, or shell patterns, of layers that `quantize` leaves as they are.
        layers: Other recipes for the layers of these names or patterns.
        task: "generation", "embedding" or "classification", in place of the checkpoint's own.
    """
    choices = Choices.of(quantize, dtype, context, rows, activations, head, calibration, skip, layers, task)
    compiled = executable(folder_or_hub_id, target, choices, threads, device, revision, tuning)
    if isinstance(model := loading.model_of(compiled), runtime.Model):
        raise InputError(f"{folder_or_hub_id} was not compiled from a checkpoint; open it with scaledmm.load")
    return model


def locate(source: Source, revision: str | None = None, quantize: str | None = None, task: str | None = None) -> Path:
    """The folder of a checkpoint or of a compiled model. No weight is fetched for a config that cannot be compiled."""
    chosen = Choices.of(quantize, task=task)
    return sources.locate(source, revision, lambda folder: _task(folder, chosen).check_config(folder, quantize))


def executable(
    source: Source,
    target: str | None,
    choices: Choices,
    threads: int | None,
    device: int | str | None = None,
    revision: str | None = None,
    tuning: Source | None = None,
) -> Executable:
    """Of a checkpoint, from the cache if it is there, or of a folder that was compiled from one."""
    index = targets.device_index(device)
    options = Options(targets.resolve(target or "cpu", index, tuning))
    workers.count(threads)
    folder = locate(source, revision, choices.quantize, choices.task)
    if not is_checkpoint(folder):
        if choices != Choices() or tuning or target not in (None, "cpu"):
            raise InputError(
                f"{folder} is compiled already; target, quantize, dtype and the like apply only to a checkpoint"
            )
        return runtime.open_executable(folder, threads, device=index)
    opening.check_index(options.target.backend, index)
    from scaledmm.checkpoints.files import fingerprints  # imports xxhash, which a compiled folder can do without
    from scaledmm.core.progress import compile_stage

    choices = dataclasses.replace(choices, task=choices.task or own_task(folder))
    fingerprint, is_cached = fingerprints.fingerprint(folder), True

    @compile_stage("loading")
    def build(output: Path) -> None:
        nonlocal is_cached
        is_cached = False
        _task(folder, choices).compile(folder, output, options, choices)
        gc.collect()  # a compile defers this, and it would stall the first answer
        if fingerprints.fingerprint(folder) != fingerprint:
            raise InputError(f"{folder} changed while it was compiled; try again once nothing writes to it")

    built = cache.load_or_build(cache.key(options, "checkpoint", repr(choices), fingerprint), build)
    if is_cached and choices.context is None and settings.is_language_model(built):  # a compile has said so already
        settings.warn_if_shortened(settings.of_folder(built))
    return Executable(built, threads, device=index)


def traced(source: Source, fixed: bool = False, **choices: object) -> Trace:
    """The checkpoint's program, with example inputs. The keywords are those of `Choices.of`."""
    chosen, folder = Choices.of(**choices), locate(source)
    return _task(folder, chosen).trace(folder, chosen, fixed)


def fixed_steps(
    source: Source, prefill: int | None, function: str | None, **choices: object
) -> tuple[dict[str, Trace], dict[str, bytes]]:
    """The checkpoint as static functions, or only `function`, and the files that it needs to generate."""
    chosen, folder = Choices.of(**choices), locate(source)
    return _task(folder, chosen).fixed_steps(folder, chosen, prefill, function)


def compile_to(source: Source, folder: Path, options: Options, **choices: object) -> None:
    chosen, checkpoint = Choices.of(**choices), locate(source)
    _task(checkpoint, chosen).compile(checkpoint, Path(folder), options, chosen)


def quantize_to(source: Source, folder: Path, revision: str | None = None, **choices: object) -> None:
    """Writes a compressed-tensors checkpoint."""
    chosen = Choices.of(**choices)
    staging.check_empty(folder)
    with _needing_transformers():
        from scaledmm.checkpoints import saving

    saving.check_recipes(chosen)  # before any download
    if not is_checkpoint(checkpoint := locate(source, revision, chosen.quantize, chosen.task)):
        raise InputError(f"{source} is compiled already; give the checkpoint that it came from")
    _task(checkpoint, chosen).save(checkpoint, folder, chosen)


def _task(folder: Path, choices: Choices) -> Task:
    with _needing_transformers():
        from scaledmm.checkpoints import catalogue
    return catalogue.task_of(folder, choices)


@contextlib.contextmanager
def _needing_transformers() -> Iterator[None]:
    try:
        with patches.torchao_notices_hidden(), full_collections_deferred():  # transformers imports torchao
            yield
    except ModuleNotFoundError as error:
        raise InputError(f"compiling a checkpoint needs {error.name}; install scaledmm[checkpoints]") from error
