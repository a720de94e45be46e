"""Compile a program or a checkpoint to a folder that the IREE runtime runs.

The folder holds module.vmfb, weights.safetensors and manifest.json. With --emit, OUT is an .mlir or .tosa file instead.
With --stop-after, it holds program.mlir in place of the module, and is a SOURCE again.

Example:
  scaledmm compile mlp.pt2 -o mlp
"""

from __future__ import annotations

import argparse
import dataclasses
import io
from itertools import takewhile
from pathlib import Path

from scaledmm.cli import common
from scaledmm.core import documents
from scaledmm.core.options import STAGES, TOSA_OPS
from scaledmm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2, .mlir or .tosa file, a checkpoint, or a folder that --stop-after wrote")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="the folder or file to write")
    common.add_options(parser)
    parser.add_argument("--dump-dir", metavar="DIR", type=Path, help="keep each stage's IR and the assembly here")
    parser.add_argument("--stop-after", choices=STAGES, help="write the IR after this stage, with its weights")
    parser.add_argument("--emit", choices=("torch", "tosa"), help="write this stage's MLIR instead of compiling")
    parser.add_argument("--matmuls-only", action="store_true", help="with --emit tosa: only the matmuls' functions")
    parser.add_argument("--tosa-op", choices=TOSA_OPS, help="with --emit tosa: matmul_t is the draft's successor op")


def run(arguments: argparse.Namespace) -> int:
    if arguments.emit != "tosa" and (arguments.matmuls_only or arguments.tosa_op):
        raise InputError("--matmuls-only and --tosa-op apply only with --emit tosa")
    if arguments.emit and arguments.stop_after:
        raise InputError("--emit writes a file and --stop-after a folder; give one of them")
    if arguments.emit:
        _emit(arguments)
    else:
        to_folder(arguments, arguments.output)
    return 0


def to_folder(arguments: argparse.Namespace, output: Path) -> None:
    options = common.options(arguments, stopped := common.stopped(arguments))
    if stopped:
        from scaledmm.driver import pipeline

        if output.exists() and output.samefile(arguments.source):
            raise InputError(f"{output} is the source, which would be lost; give -o another folder")
        pipeline.resume(stopped, options, output)
    elif common.is_checkpoint(arguments):
        from scaledmm import checkpoints

        checkpoints.compile_to(common.checkpoint(arguments), output, options, **common.choices(arguments))
    else:
        from scaledmm.driver import pipeline

        program = pipeline.read(Path(arguments.source), options)
        pipeline.build(program, options, output)
        if not options.stop_after:
            pipeline.warn_if_unquantised(program.calls)


def _emit(arguments: argparse.Namespace) -> None:
    from scaledmm import verifiers
    from scaledmm.driver import emitting, pipeline
    from scaledmm.importer.dialect.mlir_text import of_stage
    from scaledmm.importer.tosa import arm_tools, flatbuffers
    from scaledmm.runtime.artifact.staging import replacing_file

    output, options = arguments.output, common.options(arguments, stopped := common.stopped(arguments))
    source = Path(arguments.source) if stopped else common.source(arguments)
    if output.is_dir() or (isinstance(source, Path) and output.exists() and output.samefile(source)):
        raise InputError(f"{output} is a folder or the source itself; with --emit, -o names a new MLIR file")
    if output.is_file() and not _is_mlir(output):
        raise InputError(f"{output} holds something other than MLIR, and is kept; give -o another file")
    if flatbuffers.is_named_so(output):
        if arguments.emit != "tosa":
            raise InputError(f"{output} can hold only TOSA; give --emit tosa, or name an .mlir file")
        arm_tools.find("tosa-translate")  # fails before the work, not after
    if arguments.emit == "tosa":
        text = emitting.to_tosa(source, options, arguments.tosa_op, arguments.matmuls_only).text
    else:
        from scaledmm.importer.decompositions import is_known_to_torch_mlir

        program = pipeline.read(source, dataclasses.replace(options, kernels="portable"), is_known_to_torch_mlir)
        with program.editing():
            verifiers.verify(program)
            text = of_stage(program, STAGES[0])
    with replacing_file(output) as file:
        if flatbuffers.is_named_so(output):
            flatbuffers.write(text, file)
            print(*takewhile(lambda line: line.startswith("//"), io.StringIO(text)), sep="", end="")
        else:
            file.write_text(text, encoding="utf-8")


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
