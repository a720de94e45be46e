"""Runs scaledmm's passes on an MLIR file, in the order given, and prints the result. It works like mlir-opt.

On the folder of a compile that stopped after a stage, the passes have its weights and its options.

Example:
  scaledmm-opt calls.mlir --upgrade-legacy-calls --describe-calls --split-input-file
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from scaledmm.cli import common, expectations
from scaledmm.cli.main import guarded
from scaledmm.core.options import Options
from scaledmm.driver.passes import PASSES
from scaledmm.errors import Diagnostic, InputError, InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.ir.program import Program

_SEPARATOR = "// -----"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    return guarded(parser.prog, lambda: _run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scaledmm-opt", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = "MLIR text, or a folder that `compile --stop-after` wrote (default: standard input)"
    parser.add_argument("source", metavar="SOURCE", nargs="?", default="-", help=source)
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="where to write (default: standard output)")
    parser.add_argument("--split-input-file", action="store_true", help=f"treat the parts between `{_SEPARATOR}` apart")
    parser.add_argument(
        "--verify-diagnostics", action="store_true", help="succeed if the errors are the file's `expected-error`s"
    )
    parser.add_argument("--mlir-print-op-generic", action="store_true", help="print the generic form")
    parser.add_argument("--mlir-print-debuginfo", action="store_true", help="print locations")
    common.add_options(parser)
    parser.add_argument("--tosa-cast", action="store_true", help="as for `compile --emit tosa`")
    group = parser.add_argument_group("passes, in the order of a compile")
    for entry in PASSES:
        group.add_argument(f"--{entry.name}", dest="passes", action="append_const", const=entry, help=entry.summary)
    return parser


def _run(arguments: argparse.Namespace) -> int:
    from scaledmm.importer.dialect.mlir_text import decoded, parse
    from scaledmm.runtime.artifact.manifest import PROGRAM
    from scaledmm.runtime.artifact.staging import replacing_file

    stopped = common.stopped(arguments)
    options = dataclasses.replace(common.options(arguments, stopped), tosa_cast=arguments.tosa_cast)
    options = dataclasses.replace(options, decode_entry=options.decode_entry or not stopped)  # for that pass
    source = Path(arguments.source, PROGRAM) if stopped else arguments.source
    name = "<stdin>" if source == "-" else str(source)
    text = decoded(sys.stdin.buffer.read() if arguments.source == "-" else Path(name).read_bytes(), name)
    outputs, status = [], 0
    for part in _parts(text) if arguments.split_input_file else [text]:
        output, faults, failure = "", [], 0
        try:
            output = _transformed(stopped.program if stopped else parse(part, name), arguments, options)
        except (InputError, InvalidProgramError, UnsupportedProgramError) as error:
            faults, failure = _diagnostics(error, name), error._exit_status
        if arguments.verify_diagnostics:
            faults = expectations.mismatches(part, name, faults)
            failure = 1 if faults else 0
        for fault in faults:
            print(f"{str(fault.origin) or name}: error: {fault.message}", file=sys.stderr)
        outputs.append(output)
        status = status or failure
    printed = f"{_SEPARATOR}\n".join(outputs)
    if arguments.output is None or str(arguments.output) == "-":
        sys.stdout.write(printed)
    elif status == 0:
        with replacing_file(arguments.output) as file:
            file.write_text(printed, encoding="utf-8")
    return status


def _parts(text: str) -> Iterator[str]:
    """Each part starts with as many empty lines as came before it, so that it keeps its line numbers."""
    lines = 0
    for part in re.split(rf"(?m)^[ \t]*{_SEPARATOR}[ \t\r]*$", text):
        yield "\n" * lines + part
        lines += part.count("\n")


def _transformed(program: Program, arguments: argparse.Namespace, options: Options) -> str:
    from scaledmm.importer.dialect import mlir_text

    with program.editing():
        for entry in arguments.passes or ():
            entry.run(program, options)
        return mlir_text.printed(program, arguments.mlir_print_op_generic, arguments.mlir_print_debuginfo)


def _diagnostics(error: InputError | InvalidProgramError | UnsupportedProgramError, name: str) -> list[Diagnostic]:
    if not isinstance(error, InputError):
        return list(error._diagnostics)
    lines = re.finditer(rf"(?m)^(?:{re.escape(name)}(?::(\d+))?: )?(.+)$", str(error))
    return [Diagnostic(Origin("", name, int(line[1])) if line[1] else Origin(), line[2]) for line in lines]
