"""The arguments that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from scaledmm import targets
from scaledmm.core import documents
from scaledmm.core.options import KERNELS, STAGES, V1_SCALES, Options
from scaledmm.errors import InputError
from scaledmm.quantisation.conversions import CONVERSIONS

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source
    from scaledmm.driver.stopped import Stopped

_CHOICES = ("quantize", "context", "rows", "activations", "head", "calibration", "skip", "layer", "task")


def add_source(parser: argparse.ArgumentParser, help: str = "a .pt2, .mlir or .tosa file, or a checkpoint") -> None:
    parser.add_argument("source", metavar="SOURCE", help=help)
    parser.add_argument("--quantize", metavar="RECIPE", help="quantise an ordinary checkpoint, as for generate")
    add_task(parser)
    add_widths(parser)
    add_revision(parser)
    add_cache(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    """Of the commands that run a checkpoint, or a folder that was compiled from one."""
    add = parser.add_argument
    add("source", metavar="CHECKPOINT|MODEL", help="a folder or a hub id")
    add("--quantize", metavar="RECIPE", help=f"quantise an ordinary checkpoint: {', '.join(CONVERSIONS)}")
    add_task(parser)
    add_widths(parser)
    add_revision(parser)
    add_cache(parser)
    add("--target", help="a name that `scaledmm targets` lists (default: this CPU)")
    add("--threads", metavar="N", type=int, help="CPU threads (default: one a core)")
    add("--device", metavar="N", help="the index of the GPU to run on (default: 0)")


def add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", help="generation, embedding or classification (default: the checkpoint's own)")


def add_widths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--activations", metavar="int8", help="round the activations of stored 4-bit weights to int8")
    parser.add_argument("--head", metavar="int8", help="round the weight of a checkpoint's output head to int8")
    add_rounding(parser)


def add_rounding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibration", metavar="self|FILE", help="round by a text file, or by text that the model samples itself"
    )
    parser.add_argument("--skip", metavar="LAYER", action="append", help="a name or pattern that --quantize leaves")
    parser.add_argument("--layer", metavar="LAYER=RECIPE", action="append", help="another recipe for a name or pattern")


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="NAME", help="a hub id's branch, tag or commit (default: main)")


def add_cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context", metavar="N", type=int, help="the most tokens in one of a checkpoint's sequences or texts"
    )
    parser.add_argument("--rows", metavar="N", type=int, help="how many sequences a checkpoint's cache holds")


def choices(arguments: argparse.Namespace) -> dict[str, object]:
    """The keywords of `checkpoints.Choices.of`."""
    found = {name: getattr(arguments, name, None) for name in _CHOICES}
    if (file := found["calibration"]) is not None and file.lower() != "self":
        found["calibration"] = [documents.read_text(Path(file))]
    named = [each.rpartition("=") for each in found.pop("layer") or ()]
    if any(not name for name, _, _ in named):
        raise InputError("--layer takes a layer's name and its recipe, as in --layer '*.down_proj=mxint8a8'")
    return found | {"layers": {name: recipe for name, _, recipe in named}}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="a name that `scaledmm targets` lists (default: this CPU)")
    parser.add_argument("--tuning", metavar="FILE", type=Path, help="the table of tiles that the GPU check wrote")
    parser.add_argument("--kernels", choices=KERNELS, help="portable compiles each matmul's TOSA itself")
    parser.add_argument(
        "--v1-scales",
        choices=V1_SCALES,
        help="the layout of block scales given to the older torch._scaled_mm, where the program does not tell it",
    )


def options(arguments: argparse.Namespace, stopped: Stopped | None = None) -> Options:
    """Where SOURCE is `stopped`, those that are not given are its own."""
    own = stopped.options if stopped else None
    target = own.target if own and not (arguments.target or arguments.tuning) else None
    target = target or targets.resolve(arguments.target or (own.target.name if own else "cpu"), tuning=arguments.tuning)
    given = {name: getattr(arguments, name, None) for name in ("kernels", "v1_scales", "dump_dir", "stop_after")}
    found = dataclasses.replace(own or Options(target), target=target, **{k: v for k, v in given.items() if v})
    if stopped and stopped.stage != STAGES[0] and found != stopped.options:
        raise InputError(
            f"{arguments.source} stopped after the stage {stopped.stage}, which was made for its own target and "
            f"options; leave them out, or stop after {STAGES[0]}"
        )
    return found


def stopped(arguments: argparse.Namespace) -> Stopped | None:
    """SOURCE, if it is a folder that --stop-after wrote."""
    from scaledmm.runtime.artifact import folder

    if not folder.is_stopped(Path(arguments.source)):
        return None
    _refuse(arguments, ("revision", *_CHOICES), "stopped after a stage")
    from scaledmm.driver.stopped import read

    return read(Path(arguments.source))


def _refuse(arguments: argparse.Namespace, names: Iterable[str], state: str) -> None:
    for name in names:
        if getattr(arguments, name, None) not in (None, "cpu", KERNELS[0]):  # a default that is spelled out is none
            raise InputError(f"{arguments.source} is {state}; --{name.replace('_', '-')} is for a source")


def is_compiled(arguments: argparse.Namespace) -> bool:
    """Whether SOURCE is a compiled folder. If it is, no option for a compile may be given."""
    from scaledmm.runtime.artifact import folder

    if not folder.is_model(Path(arguments.source)):
        return False
    names = "target", "tuning", "kernels", "v1_scales", "revision", *_CHOICES
    _refuse(arguments, names, "compiled already")
    return True


def is_checkpoint(arguments: argparse.Namespace) -> bool:
    """Whether SOURCE is a checkpoint. If it is not, it must be a file."""
    if Path(arguments.source).suffix.lower() not in (".pt2", ".mlir", ".tosa") and not Path(arguments.source).is_file():
        from scaledmm import checkpoints

        if checkpoints.is_checkpoint(arguments.source):
            return True
    if not Path(arguments.source).is_file():
        from scaledmm.runtime.artifact import folder

        if folder.is_stopped(Path(arguments.source)):
            raise InputError(
                f"{arguments.source} stopped after a stage; give this command the source that it came from"
            )
        exists = Path(arguments.source).exists()
        fault = "is not a .pt2, .mlir or .tosa file or a checkpoint" if exists else "does not exist"
        raise InputError(f"{arguments.source} {fault}; check the path")
    if given := next((name for name in ("quantize", "calibration", "skip", "layer") if getattr(arguments, name)), None):
        raise InputError(f"--{given} applies only to a checkpoint; quantise a program before exporting it")
    if arguments.context is not None or arguments.rows is not None:
        raise InputError("--context and --rows apply only to a checkpoint")
    if arguments.activations is not None or arguments.head is not None:
        raise InputError("--activations and --head apply only to a checkpoint")
    if getattr(arguments, "task", None):
        raise InputError("--task applies only to a checkpoint")
    if arguments.revision:
        raise InputError("--revision applies only to a hub id")
    return False


def source(arguments: argparse.Namespace, fixed: bool = False) -> Source:
    """What `pipeline.read` takes. `fixed` gives a checkpoint's step static sizes."""
    if not is_checkpoint(arguments):
        return Path(arguments.source)
    from scaledmm import checkpoints

    return checkpoints.traced(checkpoint(arguments), fixed, **choices(arguments))


def checkpoint(arguments: argparse.Namespace) -> Path:
    """SOURCE's folder, fetched if it is a hub id."""
    from scaledmm import checkpoints

    return checkpoints.locate(arguments.source, arguments.revision, arguments.quantize, arguments.task)
