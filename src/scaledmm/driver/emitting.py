"""From a source to TOSA that stands alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from scaledmm.core import documents
from scaledmm.core.options import MATMULS, PROGRAM, TOSA_OPS, Options
from scaledmm.core.progress import compile_stage
from scaledmm.core.weights import Weight
from scaledmm.driver import carried_files, passes, pipeline
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.exporter.notes import CHANGED, text_with_notes
from scaledmm.exporter.torch_conversion import is_converted
from scaledmm.exporter.validation import SUGGESTION
from scaledmm.importer.tosa import flatbuffers
from scaledmm.ir import blobs, dialect, tosa
from scaledmm.ir.program import Program, origin
from scaledmm.ops.description import Description
from scaledmm.runtime.artifact.staging import replacing_file

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source


@dataclass(frozen=True)
class Emitted:
    module: str  # without the data of `resources`
    matmuls: list[tuple[str, Description]]  # each with its layer
    resources: Mapping[str, Weight]

    @property
    def text(self) -> str:
        """All of it, in memory."""
        return self.module + (b"".join(blobs.section(self.resources)).decode() if self.resources else "")

    @property
    def notes(self) -> str:
        return self.module[: self.module.index('\n"builtin.module"') + 1]

    @property
    def changes_inputs(self) -> bool:
        return f", {CHANGED}: " in self.notes

    def write(self, output: Path, apart: bool = False) -> None:
        """Text is written with one weight in memory at a time. `apart` puts the resources in a file beside it."""
        if flatbuffers.is_named_so(output):
            with replacing_file(output) as staged:
                flatbuffers.write(self.text, staged)
            return
        with replacing_file(output) as staged, staged.open("wb") as file:
            file.write(self.module.encode())
            if apart:
                with replacing_file(blobs.beside(output)) as other, other.open("wb") as resources:
                    resources.writelines(blobs.section(self.resources))
            elif self.resources:
                file.writelines(blobs.section(self.resources))


def check_beside(output: Path, source: Path) -> None:
    """Raises InputError if the file of resources for `output` would replace what is not its own."""
    beside = blobs.beside(output)
    if beside == output or flatbuffers.is_named_so(output) or (output.exists() and not output.is_file()):
        raise InputError(f"{output} can have no file of weights beside it; give -o a file that ends in .mlir")
    if beside.exists():
        with documents.open_file(beside) as file:
            is_ours = file.read(len(blobs.OPENING)) == blobs.OPENING
        if not is_ours or (source.is_file() and beside.resolve() == blobs.beside(source).resolve()):
            raise InputError(
                f"{beside} is not an earlier file of this output's weights, and is kept; give -o another name"
            )


@compile_stage("loading")
def to_tosa(
    source: Source,
    options: Options,
    tosa_op: str | None = None,
    matmuls_only: bool = False,
    function: str | None = None,
    files: Mapping[str, bytes] = {},
) -> Emitted:
    """A whole program has its quantisers recognised, as for tuned kernels: TOSA cannot say torchao's own graphs.

    `function` keeps only that one. `files` are those of a language model, which needs all its functions.
    """
    kernels, goal = ("portable", MATMULS) if matmuls_only else ("tuned", PROGRAM)
    successor = tosa_op == TOSA_OPS[1]
    options = dataclasses.replace(options, kernels=kernels, fuses_b=False, goal=goal, uses_matmul_t=successor)
    program = pipeline.read(source, options, is_converted)
    with program.editing():
        if successor and not matmuls_only and tosa.operations(program):
            raise UnsupportedProgramError(f"the source is TOSA, whose ops are not rewritten; {SUGGESTION}")
        if len(program.definitions(public=True)) > 1:  # only a resource can be shared by functions
            options = dataclasses.replace(options, uses_resources=True)
        if function is not None:
            _keep_only(program, function)
        passes.run_stage("described", program, options)
        matmuls = [(origin(op).layer, dialect.description_of(op)) for op in dialect.described_operations(program)]
        passes.run_stage("tosa", program, options)
        passes.run(passes.EXPORT, program, options)
        if files and function is None and not matmuls_only:
            carried_files.pack(program, files)
        return Emitted(text_with_notes(program), matmuls, blobs.named(program))


def _keep_only(program: Program, function: str) -> None:
    """The others stay if it calls them."""
    public = program.definitions(public=True)
    if function not in public:
        raise InputError(f"the source has no function {function!r}; name one of {', '.join(public)}")
    called = {call.attributes["callee"].value for call in program.operations("func.call")}
    for name in public.keys() - called - {function}:
        public[name].erase()
        program.functions.pop(name, None)
    if len(public) > 1 and blobs.FILES in program.module.operation.attributes:
        del program.module.operation.attributes[blobs.FILES]
