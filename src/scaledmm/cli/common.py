"""The arguments that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from scaledmm import targets
from scaledmm.core.options import KERNELS, V1_SCALES, Options
from scaledmm.errors import InputError

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source


def add_source(parser: argparse.ArgumentParser, help: str = "a .pt2 file, an .mlir file, or a checkpoint") -> None:
    parser.add_argument("source", metavar="SOURCE", help=help)
    parser.add_argument("--quantize", metavar="RECIPE", help="quantise an ordinary checkpoint, as for generate")
    add_widths(parser)
    add_revision(parser)
    add_cache(parser)


def add_widths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--activations", metavar="int8", help="round the activations of stored 4-bit weights to int8")
    parser.add_argument("--head", metavar="int8", help="round the weight of a checkpoint's output head to int8")


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="NAME", help="a hub id's branch, tag or commit (default: main)")


def add_cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--context", metavar="N", type=int, help="the most tokens in one of a checkpoint's sequences")
    parser.add_argument("--rows", metavar="N", type=int, help="how many sequences a checkpoint's cache holds")


def choices(arguments: argparse.Namespace) -> dict[str, object]:
    """The keywords of `checkpoints.Choices.of`."""
    return {name: getattr(arguments, name) for name in ("quantize", "context", "rows", "activations", "head")}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="cpu", help="a name that `scaledmm targets` lists (default: this CPU)")
    parser.add_argument("--tuning", metavar="FILE", type=Path, help="the table of tiles that the GPU check wrote")
    parser.add_argument(
        "--kernels", choices=KERNELS, default=KERNELS[0], help="portable compiles each matmul's TOSA itself"
    )
    parser.add_argument(
        "--v1-scales",
        choices=V1_SCALES,
        help="the layout of block scales given to the older torch._scaled_mm, where the program does not tell it",
    )


def options(arguments: argparse.Namespace) -> Options:
    dump_dir = getattr(arguments, "dump_dir", None)
    target = targets.resolve(arguments.target, tuning=arguments.tuning)
    return Options(target, arguments.kernels, arguments.v1_scales, dump_dir)


def is_compiled(arguments: argparse.Namespace) -> bool:
    """Whether SOURCE is a compiled folder. If it is, no option for a compile may be given."""
    from scaledmm.runtime.artifact import folder

    if not folder.is_model(Path(arguments.source)):
        return False
    defaults = argparse.ArgumentParser()
    add_source(defaults)
    add_options(defaults)
    for name in "target", "tuning", "kernels", "v1_scales", "revision", *choices(arguments):
        if getattr(arguments, name) != defaults.get_default(name):
            raise InputError(f"{arguments.source} is compiled already; --{name.replace('_', '-')} is for a source")
    return True


def is_checkpoint(arguments: argparse.Namespace) -> bool:
    """Whether SOURCE is a checkpoint. If it is not, it must be a file."""
    if Path(arguments.source).suffix.lower() not in (".pt2", ".mlir") and not Path(arguments.source).is_file():
        from scaledmm import checkpoints

        if checkpoints.is_checkpoint(arguments.source):
            return True
    if not Path(arguments.source).is_file():
        exists = Path(arguments.source).exists()
        fault = "is not a .pt2 file, an .mlir file or a checkpoint" if exists else "does not exist"
        raise InputError(f"{arguments.source} {fault}; check the path")
    if arguments.quantize:
        raise InputError("--quantize applies only to a checkpoint; quantise a program before exporting it")
    if arguments.context is not None or arguments.rows is not None:
        raise InputError("--context and --rows apply only to a checkpoint")
    if arguments.activations is not None or arguments.head is not None:
        raise InputError("--activations and --head apply only to a checkpoint")
    if arguments.revision:
        raise InputError("--revision applies only to a hub id")
    return False


def source(arguments: argparse.Namespace) -> Source:
    """What `pipeline.read` takes."""
    if not is_checkpoint(arguments):
        return Path(arguments.source)
    from scaledmm import checkpoints

    return checkpoints.traced(checkpoint(arguments), **choices(arguments))


def checkpoint(arguments: argparse.Namespace) -> Path:
    """SOURCE's folder, fetched if it is a hub id."""
    from scaledmm import checkpoints

    return checkpoints.locate(arguments.source, arguments.revision, arguments.quantize)
