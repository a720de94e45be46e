"""Compile a program or a checkpoint to a folder that the IREE runtime runs.

The folder holds module.vmfb, weights.safetensors and manifest.json. With --emit, OUT is an .mlir or .tosa file instead.
With --stop-after, it holds program.mlir in place of the module, and is a SOURCE again.

Example:
  scaledmm compile mlp.pt2 -o mlp
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from scaledmm.cli import common
from scaledmm.core import documents
from scaledmm.core.options import STAGES, TOSA_OPS, Options
from scaledmm.errors import InputError

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source

_FOR_TOSA = ("matmuls_only", "tosa_op", "tosa_cast", "function", "prefill", "external_weights")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2, .mlir or .tosa file, a checkpoint, or a folder that --stop-after wrote")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="the folder or file to write")
    common.add_options(parser)
    parser.add_argument("--dump-dir", metavar="DIR", type=Path, help="keep each stage's IR and the assembly here")
    parser.add_argument("--stop-after", choices=STAGES, help="write the IR after this stage, with its weights")
    parser.add_argument("--emit", choices=("torch", "tosa"), help="write this stage's MLIR instead of compiling")
    parser.add_argument(
        "--matmuls-only", action="store_true", default=None, help="with --emit tosa: only the matmuls' functions"
    )
    parser.add_argument("--tosa-op", choices=TOSA_OPS, help="with --emit tosa: matmul_t is the draft's successor op")
    parser.add_argument(
        "--tosa-cast", action="store_true", default=None, help="with --emit tosa: round MX activations by TOSA's one op"
    )
    parser.add_argument("--function", metavar="NAME", help="with --emit tosa: only this one, as Arm's serialiser needs")
    parser.add_argument(
        "--prefill", metavar="N", type=int, help="with --emit tosa: the tokens of a checkpoint's @prefill"
    )
    parser.add_argument(
        "--external-weights",
        action="store_true",
        default=None,
        help="with --emit tosa: write the weights to a .resources file beside OUT",
    )


def run(arguments: argparse.Namespace) -> int:
    given = [f"--{name.replace('_', '-')}" for name in _FOR_TOSA if getattr(arguments, name) is not None]
    if arguments.emit != "tosa" and given:
        raise InputError(f"{' and '.join(given)} can be given only with --emit tosa")
    if arguments.emit and arguments.stop_after:
        raise InputError("--emit writes a file and --stop-after a folder; give one of them")
    if arguments.emit:
        _emit(arguments)
    else:
        to_folder(arguments, arguments.output)
    return 0


def to_folder(arguments: argparse.Namespace, output: Path) -> None:
    from scaledmm.core.progress import compile_stage

    options = common.options(arguments, stopped := common.stopped(arguments))
    if not stopped and common.is_checkpoint(arguments):
        from scaledmm import checkpoints

        folder = common.checkpoint(arguments)  # a download has its own bar
        with compile_stage("loading"):
            checkpoints.compile_to(folder, output, options, **common.choices(arguments))
        return
    from scaledmm.driver import pipeline

    if stopped:
        if output.exists() and output.samefile(arguments.source):
            raise InputError(f"{output} is the source, which would be lost; give -o another folder")
        pipeline.resume(stopped, options, output)
        return
    with compile_stage("loading"):
        program = pipeline.read(Path(arguments.source), options)
        pipeline.build(program, options, output)
    if not options.stop_after:
        pipeline.warn_if_unquantised(program.calls)


def _emit(arguments: argparse.Namespace) -> None:
    from scaledmm.runtime.artifact.manifest import PROGRAM

    output, options = arguments.output, common.options(arguments, stopped := common.stopped(arguments))
    is_checkpoint = not stopped and common.is_checkpoint(arguments)
    read = Path(arguments.source, PROGRAM) if stopped else arguments.source
    if output.is_dir() or (not is_checkpoint and output.exists() and output.samefile(read)):
        raise InputError(f"{output} is a folder or the source itself; with --emit, -o names a new MLIR file")
    if output.is_file() and not _is_mlir(output):
        raise InputError(f"{output} holds something other than MLIR, and is kept; give -o another file")
    if arguments.emit == "tosa":
        _emit_tosa(arguments, options, is_checkpoint)
        return
    from scaledmm import verifiers
    from scaledmm.driver import pipeline
    from scaledmm.importer.decompositions import is_known_to_torch_mlir
    from scaledmm.importer.dialect.mlir_text import of_stage
    from scaledmm.importer.tosa import flatbuffers
    from scaledmm.runtime.artifact.staging import replacing_file

    if flatbuffers.is_named_so(output):
        raise InputError(f"{output} can hold only TOSA; give --emit tosa, or name an .mlir file")
    source = Path(arguments.source) if stopped else common.source(arguments)
    program = pipeline.read(source, dataclasses.replace(options, kernels="portable"), is_known_to_torch_mlir)
    with program.editing():
        verifiers.verify(program)
        text = of_stage(program, STAGES[0])
    with replacing_file(output) as file:
        file.write_text(text, encoding="utf-8")


def _emit_tosa(arguments: argparse.Namespace, options: Options, is_checkpoint: bool) -> None:
    from scaledmm.driver import emitting
    from scaledmm.importer.tosa import arm_tools, flatbuffers

    is_whole, apart = not arguments.matmuls_only, bool(arguments.external_weights)
    if arguments.tosa_cast and not is_whole:
        raise InputError("--matmuls-only writes no quantisers, so --tosa-cast has none to change; leave one out")
    if arguments.prefill is not None and not (is_checkpoint and is_whole):
        raise InputError("--prefill applies only to a checkpoint that is written whole")
    if is_serialised := flatbuffers.is_named_so(arguments.output):  # these fail before the work, not after
        arm_tools.find("tosa-translate")
        if is_checkpoint and is_whole and arguments.function is None:
            raise InputError(
                "a .tosa file holds one function; give --function prefill or decode, or name an .mlir file"
            )
    if apart:
        emitting.check_beside(arguments.output, Path(arguments.source))
    source: Source = Path(arguments.source)
    files: dict[str, bytes] = {}
    if is_checkpoint and is_whole:
        from scaledmm import checkpoints

        folder, choices = common.checkpoint(arguments), common.choices(arguments)
        source, files = checkpoints.fixed_steps(folder, arguments.prefill, arguments.function, **choices)
    elif is_checkpoint:
        source = common.source(arguments)
    options = dataclasses.replace(options, uses_resources=apart or is_checkpoint, tosa_cast=bool(arguments.tosa_cast))
    emitted = emitting.to_tosa(source, options, arguments.tosa_op, not is_whole, arguments.function, files)
    emitted.write(arguments.output, apart)
    if is_serialised:  # which has no comments
        print(emitted.notes, end="")


def _is_mlir(path: Path) -> bool:
    """Whether the file is named as MLIR, is empty, or starts as what --emit writes."""
    from scaledmm.importer.tosa.flatbuffers import is_flatbuffer

    with documents.open_file(path) as file:
        start = file.read(16)
    if is_flatbuffer(start):
        return True
    return (
        path.suffix.lower() == ".mlir" or not start or start.startswith((b"// TOSA", b"module ", b'"builtin.module"'))
    )
