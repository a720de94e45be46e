"""From a source to TOSA that stands alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scaledmm.core.options import TOSA_OPS, Options
from scaledmm.driver import pipeline
from scaledmm.errors import UnsupportedProgramError
from scaledmm.exporter import emit_tosa
from scaledmm.exporter.notes import CHANGED
from scaledmm.exporter.torch_conversion import is_converted
from scaledmm.exporter.validation import SUGGESTION
from scaledmm.exporter.whole import OPS
from scaledmm.ir import dialect
from scaledmm.ir.program import origin
from scaledmm.lowering.describing.calls import describe_calls
from scaledmm.lowering.describing.grouped_calls import describe_grouped_calls
from scaledmm.lowering.describing.linears import describe_weight_only
from scaledmm.lowering.describing.quantised import absorb_quantisers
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
    options = dataclasses.replace(options, kernels="portable" if matmuls_only else "tuned", fuses_b=False)
    program = pipeline.read(source, options, is_converted)
    with program.editing():
        describe_calls(program)
        describe_grouped_calls(program)
        if not matmuls_only:
            absorb_quantisers(program, options)
            describe_weight_only(program)
        matmuls = [(origin(op).layer, dialect.description_of(op)) for op in program.operations(*OPS)]
        return Emitted(emit_tosa(program, matmuls_only, successor=tosa_op == TOSA_OPS[1]), matmuls)
