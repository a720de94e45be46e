"""The stages of a compile, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from scaledmm import backend, verifiers
from scaledmm.dumps import Dumps
from scaledmm.importer import entry_point, legacy, literals, mlir_text
from scaledmm.ir.program import Program
from scaledmm.lowering import attention, calls, gpu, indices, inputs, parameters, portable, single, surroundings
from scaledmm.options import Options
from scaledmm.runtime import folder, staging
from scaledmm.verifiers import linears, quantised, tosa

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from scaledmm.importer.trace import Trace

    Source = ExportedProgram | Trace | Path


def is_mlir(source: Source) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.suffix == ".mlir"


def read(source: Source, options: Options) -> Program:
    """Any source, as Torch dialect or TOSA with its weights beside it."""
    if is_mlir(source):
        program = mlir_text.read(source)
        with program.editing():
            literals.hoist_literals(program)
    else:
        from scaledmm.importer import fx  # imports torch, which MLIR sources can do without

        program = fx.to_program(trace(source, options))
    with program.editing():
        legacy.upgrade_legacy_calls(program, options)
    return program


def trace(source: Source, options: Options) -> Trace:
    """An exported program as a graph, with its activations' quantisation recognised for the tuned kernels."""
    from scaledmm.importer import export, files, fusion, trace

    if isinstance(source, trace.Trace):
        return source
    traced = export.trace(files.load_program(source) if isinstance(source, Path) else source)
    if options.kernels == "tuned":
        fusion.fuse_quantisers(traced)
    return traced


def describe(program: Program) -> None:
    """Verifies each matmul, and replaces it by its description."""
    with program.editing():
        verifiers.describe_calls(program)
        tosa.describe_tosa_calls(program)
        linears.describe_linears(program)
        quantised.absorb_quantisers(program)


def build(
    program: Program,
    options: Options,
    output: Path,
    extra_files: Mapping[str, Path] = {},
    compile_module: Callable[[Program, Options, Path], Path] = backend.compile_module,
) -> None:
    """Compiles what `read` returned into the folder `output`."""
    staging.check_destination(output)
    dump = Dumps(program, options.dump_dir)
    with program.editing(), tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        dump("torch")
        entry_point.name_entry_point(program)
        describe(program)
        program.signature = program.signature or entry_point.signature_of(program)
        dump("described")
        attention.lower_attention(program, options)
        indices.check_indices(program)
        surroundings.legalise(program, options)
        dump("bytes")
        rows = calls.bind_kernels(program, options)
        dump("kernels")
        portable.lower_tosa(program, options)
        parameters.bind_weights(program)
        inputs.protect_inputs(program)
        single.add_single_entry(program, options)
        gpu.describe_device(program, options)
        dump("iree", generic=True)
        module = compile_module(program, options, Path(scratch))
        folder.write(output, module, program.weights, program.signature, options.target, extra_files, rows)
