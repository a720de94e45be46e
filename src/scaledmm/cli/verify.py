"""Compile a program or a checkpoint, run it, and compare it with eager PyTorch.

Each matmul is compared on identical operands, and then each output. The exit status is 1 if any error is past its
bound. Without --input, it runs on the inputs that the program was exported with. A language model runs on a prompt,
and then decodes one token; with --tosa, it runs @prefill.

Examples:
  scaledmm verify mlp.pt2 --input x.safetensors
  scaledmm verify mlp.pt2 --target h100 --interpret
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from scaledmm.cli import common
from scaledmm.core.options import TOSA_OPS
from scaledmm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2 file or a checkpoint")
    common.add_options(parser)
    parser.add_argument("--input", metavar="IN", type=Path, action="append", help="inputs in a file, as for run")
    parser.add_argument(
        "--interpret", action="store_true", help="run a GPU target's code in an interpreter, with no GPU"
    )
    parser.add_argument("--tosa", action="store_true", help="run what --emit tosa writes, in Arm's reference model")
    parser.add_argument("--tosa-op", choices=TOSA_OPS, help="as --tosa, with the TOSA built on this op")
    parser.add_argument("--tosa-cast", action="store_true", help="as --tosa, with TOSA's MX rule there and in eager")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm.runtime.artifact import folder

    options, in_tosa = common.options(arguments), arguments.tosa_op or arguments.tosa or arguments.tosa_cast
    if interpret := arguments.interpret:
        from scaledmm.simulator.calls import check_target

        check_target(options.target)
    if folder.is_model(path := Path(arguments.source)) and not folder.is_stopped(path):
        raise InputError(
            f"{arguments.source} is compiled already, and verify needs the source that it came from; to run this "
            "folder with no GPU, use `scaledmm run --interpret`"
        )
    source = common.source(arguments, fixed=bool(in_tosa))

    from scaledmm.comparison import arm, inputs
    from scaledmm.comparison.compare import compare
    from scaledmm.comparison.originals import compare_with_original, loaded
    from scaledmm.comparison.report import as_json
    from scaledmm.driver import pipeline

    tosa_op = arm.chosen_op(in_tosa, arguments.target or "cpu", options.kernels)
    options = dataclasses.replace(options, fuses_b=not tosa_op, tosa_cast=arguments.tosa_cast)
    program = loaded(source) if isinstance(source, Path) else None  # a checkpoint comes as a trace
    trace = pipeline.trace(program or source, options)
    tensors = inputs.from_files(trace, arguments.input) if arguments.input else inputs.from_call(trace, None, None)
    if program:
        report = compare_with_original(trace, program, None, tensors, options, tosa_op, interpret)
    elif tosa_op or trace.generation is None:
        report = compare(trace, tensors, options, tosa_op=tosa_op, interpret=interpret)
    else:
        from scaledmm.checkpoints.tasks.generation import decode_step, with_decode_entry

        step = decode_step(tensors, trace.generation.context)
        report = compare(trace, tensors, with_decode_entry(options), step, interpret=interpret)
    print(as_json(report) if arguments.json else report)
    return 0 if report.ok else 1
