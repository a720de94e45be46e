"""The one table of passes. `scaledmm-opt` has a flag for each row.

A compile runs the stages from top to bottom. `--emit tosa` stops after the stage `tosa`, and goes on with `EXPORT`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from scaledmm.core.options import FOLDER, GOALS, MATMULS, PROGRAM, Options
from scaledmm.exporter.boundaries import order_inputs, resolve_boundaries
from scaledmm.exporter.control_flow import convert_control_flow, isolate_regions
from scaledmm.exporter.convolutions import write_convolutions
from scaledmm.exporter.functions import extract_matmuls
from scaledmm.exporter.lean import merge_equal_ops
from scaledmm.exporter.state import bridge_state, write_variables
from scaledmm.exporter.torch_conversion import convert_torch_ops
from scaledmm.exporter.validation import attach_target_and_validate
from scaledmm.exporter.weights import embed_weights
from scaledmm.exporter.whole import inline_tosa_calls, separate_results
from scaledmm.importer.dialect.entry_point import name_entry_point, read_signatures
from scaledmm.importer.dialect.legacy import upgrade_legacy_calls
from scaledmm.importer.dialect.literals import hoist_literals
from scaledmm.importer.tosa import describe_tosa_calls
from scaledmm.ir.program import Program
from scaledmm.kernels.gpu.device import describe_device
from scaledmm.lowering.alignment import align_operands
from scaledmm.lowering.binding.kernels import bind_kernels, record_kernels
from scaledmm.lowering.binding.lookups import tie_lookups
from scaledmm.lowering.binding.parameters import bind_weights
from scaledmm.lowering.cache_guard import guard_cache
from scaledmm.lowering.describing.attention_views import absorb_attention_views
from scaledmm.lowering.describing.cached import describe_cached_ops
from scaledmm.lowering.describing.calls import describe_calls
from scaledmm.lowering.describing.convolutions import absorb_patches
from scaledmm.lowering.describing.experts import describe_experts
from scaledmm.lowering.describing.grouped_calls import describe_grouped_calls
from scaledmm.lowering.describing.layers import describe_layers
from scaledmm.lowering.describing.linears import describe_linears, describe_weight_only
from scaledmm.lowering.describing.quantised import absorb_quantisers, use_tosas_rule
from scaledmm.lowering.describing.scale_ranges import mark_extreme_scales
from scaledmm.lowering.entry_points import add_decode_entry, add_few_rows_entry, choose_tokens
from scaledmm.lowering.files import admit_ops
from scaledmm.lowering.inputs import protect_inputs
from scaledmm.lowering.loops import align_loops
from scaledmm.lowering.merging import merge_linears
from scaledmm.lowering.miscompiles import clamp_gathers, isolate_slices, isolate_totals, vary_terms
from scaledmm.lowering.size_checks import hoist_size_checks
from scaledmm.lowering.torch import legalise
from scaledmm.lowering.torch.checks import check_values
from scaledmm.lowering.torch.writes import own_targets
from scaledmm.lowering.tosa import lower_tosa
from scaledmm.lowering.tosa_calls import call_tosa_functions, release_tosa_calls
from scaledmm.verifiers import verify


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[..., object]  # takes the program, and the options if it has a parameter of that name
    summary: str
    goals: tuple[str, ...] = GOALS  # those that it serves
    parsed_only: bool = False  # whether a compile runs it only on MLIR that was read from a file

    def run(self, program: Program, options: Options) -> None:
        with program.editing():
            self.function(program, *([options] if "options" in inspect.signature(self.function).parameters else []))


# `--dump-dir` keeps the IR after each stage.
STAGES = {
    "torch": (
        Pass("hoist-literals", hoist_literals, "make large literals weights", parsed_only=True),
        Pass("upgrade-legacy-calls", upgrade_legacy_calls, "rewrite _scaled_mm as _scaled_mm_v2"),
    ),
    "described": (
        Pass("describe-calls", describe_calls, "verify, and describe each scaled matmul"),
        Pass("describe-grouped-calls", describe_grouped_calls, "verify, and describe each grouped matmul"),
        Pass("describe-tosa-calls", describe_tosa_calls, "describe TOSA's block-scaled matmuls", (FOLDER, MATMULS)),
        Pass("describe-linears", describe_linears, "describe linears of a constant", (FOLDER,)),
        Pass("describe-weight-only", describe_weight_only, "describe only linears of a quantised weight", (PROGRAM,)),
        Pass("describe-experts", describe_experts, "describe a checkpoint's experts", (FOLDER,)),
        Pass("absorb-quantisers", absorb_quantisers, "move quantisers into matmuls", (FOLDER, PROGRAM)),
        Pass("use-tosas-rule", use_tosas_rule, "round MX activations by TOSA's cast, if asked to", (PROGRAM,)),
        Pass("absorb-patches", absorb_patches, "make a matmul of patches a convolution", (FOLDER, PROGRAM)),
        Pass("mark-extreme-scales", mark_extreme_scales, "check MX scales' range", (FOLDER,)),
        Pass("describe-cached-ops", describe_cached_ops, "describe ops that keep a cache", (FOLDER, PROGRAM)),
        Pass("describe-layers", describe_layers, "describe attention, convolutions, norms", (FOLDER,)),
        Pass("absorb-attention-views", absorb_attention_views, "move views into attention", (FOLDER,)),
    ),
    "tosa": (
        Pass("name-entry-point", name_entry_point, "find the public functions, and name a lone one @main"),
        Pass("call-tosa-functions", call_tosa_functions, "make each matmul a call of its TOSA function"),
    ),
    "bytes": (
        Pass("read-signature", read_signatures, "read how each public function is called"),
        Pass("check-values", check_values, "check indices and divisors that come from data"),
        Pass("own-targets", own_targets, "copy a write's target if anything else reads it"),
        Pass("legalise", legalise, "lower each Torch op as its row of the table of ops says"),
    ),
    "kernels": (
        Pass("release-tosa-calls", release_tosa_calls, "leave each unedited call of TOSA to the kernels"),
        Pass("record-kernels", record_kernels, "note each op's kernel for `inspect`"),
        Pass("guard-cache", guard_cache, "check each token's position and sequence"),
        Pass("merge-linears", merge_linears, "join the linears that read the same activations"),
        Pass("tie-lookups", tie_lookups, "read a tied embedding's rows from its matmul's weight"),
        Pass("add-few-rows-entry", add_few_rows_entry, "copy each function for calls with few rows"),
        Pass("add-decode-entry", add_decode_entry, "copy each function for dynamic sizes of 1"),
        Pass("bind-kernels", bind_kernels, "call a kernel for each described op"),
        Pass("choose-tokens", choose_tokens, "find the likeliest next tokens on a GPU"),
    ),
    "iree": (
        Pass("lower-tosa", lower_tosa, "lower TOSA to linalg and arith"),
        Pass("align-loops", align_loops, "give each while loop the form that IREE takes"),
        Pass("bind-weights", bind_weights, "make weights IREE's named parameters"),
        Pass("align-operands", align_operands, "copy what a GPU kernel would find at an odd address"),
        Pass("isolate-slices", isolate_slices, "keep slices from the fusions that fail on them"),
        Pass("isolate-totals", isolate_totals, "store a total that IREE would fuse wrongly"),
        Pass("vary-terms", vary_terms, "keep the terms of a reduction from being one scalar"),
        Pass("clamp-gathers", clamp_gathers, "keep the padding of a GPU's reduction from reading past a tensor"),
        Pass("hoist-size-checks", hoist_size_checks, "check the inputs' sizes before any work"),
        Pass("protect-inputs", protect_inputs, "keep IREE from updating an input in place"),
        Pass("describe-device", describe_device, "describe a GPU that IREE has no entry for"),
    ),
}
EXPORT = (
    Pass("extract-matmuls", extract_matmuls, "keep only the TOSA functions", (MATMULS,)),
    Pass("write-convolutions", write_convolutions, "write quantised convolutions, or their patches", (PROGRAM,)),
    Pass(
        "resolve-boundaries", resolve_boundaries, "make each argument of TOSA a constant, an input or TOSA", (PROGRAM,)
    ),
    Pass("bridge-state", bridge_state, "keep the ops on state from the conversion", (PROGRAM,)),
    Pass("convert-control-flow", convert_control_flow, "make branches and loops those of TOSA", (PROGRAM,)),
    Pass("convert-torch-ops", convert_torch_ops, "convert the Torch ops around the calls to TOSA", (PROGRAM,)),
    Pass("inline-tosa-calls", inline_tosa_calls, "inline the TOSA functions", (PROGRAM,)),
    Pass("write-variables", write_variables, "make changed buffers and caches TOSA's variables", (PROGRAM,)),
    Pass("isolate-regions", isolate_regions, "pass a branch or a loop all that its body uses", (PROGRAM,)),
    Pass("embed-weights", embed_weights, "make weights tosa.const", (PROGRAM,)),
    Pass("merge-equal-ops", merge_equal_ops, "leave one of each set of equal ops and constants", (PROGRAM,)),
    Pass("separate-results", separate_results, "give each result a tensor of its own", (PROGRAM,)),
    Pass("order-inputs", order_inputs, "put each changed input in the place of its original", (PROGRAM,)),
    Pass("validate-tosa", attach_target_and_validate, "name the extensions in use, and hold TOSA to its specification"),
)
# A compile has no use for these, since other steps do their work.
_EXTRAS = (
    Pass("admit-ops", admit_ops, "decompose the ops that have no row, as reading a file does"),
    Pass("verify-calls", verify, "report every invalid call, and change nothing"),
)
PASSES = (*(entry for stage in STAGES.values() for entry in stage), *EXPORT, *_EXTRAS)


def run_stage(stage: str, program: Program, options: Options) -> None:
    run(STAGES[stage], program, options)


def run(entries: Iterable[Pass], program: Program, options: Options) -> None:
    for entry in entries:
        # An exported program brings its signatures.
        if options.goal in entry.goals and not (program.functions and entry.parsed_only):
            entry.run(program, options)
