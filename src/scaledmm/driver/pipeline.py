"""From a source to a compiled folder, through the stages of the table of passes."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from scaledmm.core.options import STAGES, Options
from scaledmm.core.progress import compile_stage
from scaledmm.core.signature import MAIN, Signature
from scaledmm.driver import carried_files, finishing, passes, stopped
from scaledmm.driver.dumps import Dumps
from scaledmm.errors import InputError
from scaledmm.formats.recipes import UNQUANTISED
from scaledmm.importer.dialect import mlir_text
from scaledmm.importer.tosa import flatbuffers
from scaledmm.ir.program import Program
from scaledmm.lowering.files import admit, compiles
from scaledmm.runtime import opening, workers
from scaledmm.runtime.artifact import folder, staging
from scaledmm.runtime.executable import Executable

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from scaledmm.importer.decompositions import IsCore
    from scaledmm.importer.graphs.trace import Trace

    Source = ExportedProgram | Trace | Path | Mapping[str, ExportedProgram | Trace]  # the last has a function for each


def is_mlir(source: Source) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.suffix.lower() in (".mlir", flatbuffers.SUFFIX)


@compile_stage("loading")
def read(source: Source, options: Options, keeps: IsCore | None = None) -> Program:
    """Any source, as Torch dialect or TOSA with its weights beside it.

    Torch ops are decomposed until `keeps` holds for them: by default, until IREE can be given them.
    """
    keeps = keeps or (lambda call: compiles(call, options))
    if isinstance(source, Path) and folder.is_stopped(source):
        if (found := stopped.read(source)).stage != STAGES[0]:
            raise InputError(f"{source} stopped after the stage {found.stage}; for this, stop after {STAGES[0]}")
        return _admitted(found.program, options, keeps)
    if is_mlir(source):
        reader = flatbuffers if flatbuffers.is_named_so(source) else mlir_text
        return _admitted(reader.read(source), options, keeps)
    from scaledmm.importer import fx  # imports torch, which MLIR sources can do without

    traced = traces(source, options)
    with compile_stage("lowering"):
        program = fx.to_program(traced, keeps)
    passes.run_stage(STAGES[0], program, options)
    return program


def _admitted(program: Program, options: Options, keeps: IsCore) -> Program:
    """A first stage that may hold any op, as a file may."""
    with program.editing():
        admit(program, keeps)
    for entry in passes.STAGES[STAGES[0]]:
        entry.run(program, options)
    return program


def trace(source: Source, options: Options, module: torch.nn.Module | None = None) -> Trace:
    """Of a source that is one function."""
    return traces(source, options, module)[MAIN]


@compile_stage("tracing")
def traces(source: Source, options: Options, module: torch.nn.Module | None = None) -> dict[str, Trace]:
    """Each exported program as a graph, with its activations' quantisation recognised for the tuned kernels.

    `module` is the one that was exported. With it, the sizes that export never saw are checked.
    """
    from scaledmm.importer import files
    from scaledmm.importer.graphs.trace import Trace

    source = files.load_program(source) if isinstance(source, Path) else source
    found: dict[str, Any] = dict(source) if isinstance(source, Mapping) else {MAIN: source}
    originals = {name: each for name, each in found.items() if not isinstance(each, Trace)}
    for name, (traced, settled) in zip(originals, _unsettled([*originals.values()], options, module), strict=True):
        found[name] = dataclasses.replace(traced, signature=settled())
    return found


def _unsettled(
    originals: Sequence[ExportedProgram], options: Options, module: torch.nn.Module | None
) -> Iterator[tuple[Trace, Callable[[], Signature]]]:
    """Each trace, which takes only the sizes that export saw, and the check that gives its whole signature."""
    from scaledmm.importer import branches, tracing
    from scaledmm.importer.exporting.dimension_names import named

    def settled(traced: Trace, original: ExportedProgram) -> Signature:
        return named(branches.settled(traced, original, module, options.eager_v1_scales), original)

    made = tracing.traced(originals, options.kernels == "tuned", options.quantises_b)
    for traced, original in zip(made, originals, strict=True):
        signature = named(traced.signature, original)
        yield dataclasses.replace(traced, signature=signature), functools.partial(settled, traced, original)


def describe(program: Program, options: Options) -> None:
    """Verifies each op that has kernels, and replaces it by its description."""
    passes.run_stage("described", program, options)


@compile_stage("lowering")
def build(
    program: Program,
    options: Options,
    output: Path,
    extra_files: Mapping[str, Path] = {},
    after: str = STAGES[0],
    settled: Callable[[], Signature] | None = None,
) -> None:
    """Compiles what `read` returned, or what a later stage left, into the folder `output`."""
    with program.editing(), tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        extra_files = {**carried_files.unpack(program, Path(scratch)), **extra_files}
        staging.check_destination(output, extra_files)
        dump = Dumps(program, options.dump_dir)
        for stage in STAGES[STAGES.index(after) :]:
            if stage != after:
                passes.run_stage(stage, program, options)
            dump(stage)
            if stage == options.stop_after:
                stopped.write(stopped.Stopped(stage, program, options, extra_files), output)
                return
        finishing.write_folder(program, options, output, extra_files, Path(scratch), dump, settled)


def resume(found: stopped.Stopped, options: Options, output: Path) -> None:
    """Goes on from a stage. Only the first serves other options than its own."""
    if options.stop_after and STAGES.index(options.stop_after) < STAGES.index(found.stage):
        raise InputError(f"the source is past the stage {options.stop_after} already; start from an earlier one")
    if found.stage == STAGES[0] and (found.is_edited or options != found.options):
        _admitted(found.program, options, lambda call: compiles(call, options))
    build(found.program, options, output, found.extra_files, after=found.stage)


def warn_if_unquantised(calls: Iterable[Mapping[str, Any]]) -> None:
    """`calls` are the rows of a compiled program."""
    if all(call.get("recipe", UNQUANTISED) == UNQUANTISED for call in calls):
        cause = "the program holds no quantised matmul, so it will run no faster than in PyTorch"
        warnings.warn(f"{cause}; quantise it first, for instance with torchao's quantize_", stacklevel=3)


@compile_stage("loading")
def compile_executable(
    source: Source,
    options: Options,
    threads: int | None,
    device: int | None = None,
    module: torch.nn.Module | None = None,
) -> Executable:
    """It needs its device only once called, so any machine can compile and save it. `module` is as for `traces`."""
    workers.count(threads)  # refuses a bad count before the work, not after
    opening.check_index(options.target.backend, device)
    settled = None
    if module is not None:
        [(source, settled)] = _unsettled([cast("ExportedProgram", source)], options, module)
    directory = tempfile.TemporaryDirectory(prefix="scaledmm-")
    try:
        build(read(source, options), options, Path(directory.name), settled=settled)
        return Executable(folder.read(Path(directory.name)), threads, owner=directory, device=device)
    except BaseException:
        directory.cleanup()
        raise
