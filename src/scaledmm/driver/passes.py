"""The one table of passes. A compile runs it from top to bottom, and `scaledmm-opt` has a flag for each row."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scaledmm.core.lazy import LazyFunction
from scaledmm.core.options import Options

if TYPE_CHECKING:
    from scaledmm.ir.program import Program


@dataclass(frozen=True)
class Pass:
    name: str
    function: str  # takes the program, and the options if it has a parameter of that name
    summary: str
    parsed_only: bool = False  # whether a compile runs it only on MLIR that was read from a file

    def run(self, program: Program, options: Options) -> None:
        function = LazyFunction(self.function).resolve()
        with program.editing():
            function(program, *([options] if "options" in inspect.signature(function).parameters else []))


# `--dump-dir` keeps the IR after each stage.
STAGES = {
    "torch": (
        Pass("hoist-literals", "importer.literals:hoist_literals", "make large literals weights", parsed_only=True),
        Pass("upgrade-legacy-calls", "importer.legacy:upgrade_legacy_calls", "rewrite _scaled_mm as _scaled_mm_v2"),
    ),
    "described": (
        Pass("describe-calls", "lowering.describing.calls:describe_calls", "verify, and describe each scaled matmul"),
        Pass(
            "describe-grouped-calls",
            "lowering.describing.grouped_calls:describe_grouped_calls",
            "verify, and describe each grouped matmul",
        ),
        Pass("describe-tosa-calls", "importer.tosa:describe_tosa_calls", "describe TOSA's block-scaled matmuls"),
        Pass("describe-linears", "lowering.describing.linears:describe_linears", "describe linears of a constant"),
        Pass("describe-experts", "lowering.describing.experts:describe_experts", "describe a checkpoint's experts"),
        Pass("absorb-quantisers", "lowering.describing.quantised:absorb_quantisers", "move quantisers into matmuls"),
        Pass("mark-extreme-scales", "lowering.describing.scale_ranges:mark_extreme_scales", "check MX scales' range"),
        Pass("describe-cached-ops", "lowering.describing.cached:describe_cached_ops", "describe ops that keep a cache"),
        Pass(
            "describe-layers", "lowering.describing.layers:describe_layers", "describe attention, convolutions, norms"
        ),
        Pass(
            "absorb-attention-views",
            "lowering.describing.attention_views:absorb_attention_views",
            "move transposes and broadcasts into attention",
        ),
    ),
    "bytes": (
        Pass("name-entry-point", "importer.entry_point:name_entry_point", "rename the one public function @main"),
        Pass("read-signature", "importer.entry_point:read_signature", "read how @main is called", parsed_only=True),
        Pass("check-indices", "lowering.torch.checks:check_values", "check indices and divisors that come from data"),
        Pass("own-targets", "lowering.torch.writes:own_targets", "copy a write's target if anything else reads it"),
        Pass("legalise", "lowering.torch:legalise", "lower each Torch op as its row of the table of ops says"),
    ),
    "kernels": (
        Pass("guard-cache", "lowering.cache_guard:guard_cache", "check each token's position and sequence"),
        Pass("merge-linears", "lowering.merging:merge_linears", "join the linears that read the same activations"),
        Pass("add-few-rows-entry", "lowering.entry_points:add_few_rows_entry", "copy @main for calls with few rows"),
        Pass("add-decode-entry", "lowering.entry_points:add_decode_entry", "copy @main for dynamic sizes of 1"),
        Pass("bind-kernels", "lowering.binding.kernels:bind_kernels", "call a kernel for each described op"),
    ),
    "iree": (
        Pass("lower-tosa", "lowering.tosa:lower_tosa", "lower TOSA to linalg and arith"),
        Pass("bind-weights", "lowering.binding.parameters:bind_weights", "make weights IREE's named parameters"),
        Pass("isolate-slices", "lowering.miscompiles:isolate_slices", "keep slices from the fusions that fail on them"),
        Pass("isolate-totals", "lowering.miscompiles:isolate_crossed_totals", "store a total that is read two ways"),
        Pass("vary-terms", "lowering.miscompiles:vary_terms", "keep the terms of a reduction from being one scalar"),
        Pass("hoist-size-checks", "lowering.size_checks:hoist_size_checks", "check the inputs' sizes before any work"),
        Pass("protect-inputs", "lowering.inputs:protect_inputs", "keep IREE from updating an input in place"),
        Pass("describe-device", "kernels.gpu.device:describe_device", "describe a GPU that IREE has no entry for"),
    ),
}
# A compile has no use for these, since other steps do their work.
_EXTRAS = (
    Pass("admit-ops", "lowering.files:admit_ops", "decompose the ops that have no row, as reading a file does"),
    Pass("verify-calls", "verifiers:verify", "report every invalid call, and change nothing"),
    Pass("lower-attention", "lowering.describing.cached:lower_attention", "describe and bind attention"),
)
PASSES = (*(entry for stage in STAGES.values() for entry in stage), *_EXTRAS)


def run_stage(stage: str, program: Program, options: Options) -> None:
    for entry in STAGES[stage]:
        if program.signature is None or not entry.parsed_only:  # an exported program brings its signature
            entry.run(program, options)
