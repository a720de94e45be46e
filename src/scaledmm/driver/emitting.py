"""From a source to TOSA that stands alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scaledmm.core.options import MATMULS, PROGRAM, TOSA_OPS, Options
from scaledmm.driver import passes, pipeline
from scaledmm.errors import UnsupportedProgramError
from scaledmm.exporter.notes import CHANGED, text_with_notes
from scaledmm.exporter.torch_conversion import is_converted
from scaledmm.exporter.validation import SUGGESTION
from scaledmm.ir import dialect, tosa
from scaledmm.ir.program import origin
from scaledmm.ops.description import Description

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source


@dataclass(frozen=True)
class Emitted:
    text: str
    matmuls: list[tuple[str, Description]]  # each with its layer

    @property
    def changes_inputs(self) -> bool:
        return f", {CHANGED}: " in self.text[: self.text.index('"builtin.module"')]


def to_tosa(source: Source, options: Options, tosa_op: str | None = None, matmuls_only: bool = False) -> Emitted:
    """A whole program has its quantisers recognised, as for tuned kernels: TOSA cannot say torchao's own graphs."""
    if getattr(source, "generation", None) and not matmuls_only:
        raise UnsupportedProgramError(
            "a checkpoint keeps a KV cache between calls, which TOSA cannot; quantise the transformers model with "
            f"torchao and export it with use_cache=False. {SUGGESTION}"
        )
    kernels, goal = ("portable", MATMULS) if matmuls_only else ("tuned", PROGRAM)
    successor = tosa_op == TOSA_OPS[1]
    options = dataclasses.replace(options, kernels=kernels, fuses_b=False, goal=goal, uses_matmul_t=successor)
    program = pipeline.read(source, options, is_converted)
    with program.editing():
        if successor and not matmuls_only and tosa.operations(program):
            raise UnsupportedProgramError(f"the source is TOSA, whose ops are not rewritten; {SUGGESTION}")
        passes.run_stage("described", program, options)
        matmuls = [(origin(op).layer, dialect.description_of(op)) for op in dialect.described_operations(program)]
        passes.run_stage("tosa", program, options)
        passes.run(passes.EXPORT, program, options)
        return Emitted(text_with_notes(program), matmuls)
