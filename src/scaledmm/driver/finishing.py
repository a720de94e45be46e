"""The end of a compile. While IREE makes the module, the sizes are checked and the weights are written."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.core.options import Options
from scaledmm.core.progress import WEIGHTS_PERCENT, Progress, compile_stage
from scaledmm.core.signature import MAIN, Function, Signature
from scaledmm.core.weights import Array, Weight
from scaledmm.driver import cache, iree_compile
from scaledmm.driver.dumps import Dumps
from scaledmm.ir.program import Program
from scaledmm.kernels.gpu import grids
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.artifact.manifest import MODULE


def write_folder(
    program: Program,
    options: Options,
    output: Path,
    extra_files: Mapping[str, Path],
    scratch: Path,
    dump: Dumps,
    settled: Callable[[], Signature] | None,
) -> None:
    """`settled` gives the signature of a lone function, with the sizes that export never saw checked."""
    described = extra_files, program.calls, program.state, grids.of_kernels(program)
    dumping = dataclasses.replace(options, dump_dir=options.dump_dir and scratch / "dumps")
    text = program.text(generic=True)
    key = cache.key(dumping, "module", text)  # on the other thread, each file that it reads would wait for the GIL
    work = functools.partial(_module, program, dumping, scratch, text, key)
    with subprocesses.in_background(work) as compiling:

        @compile_stage("compiling")
        def module() -> bytes:
            compiling.exception()  # waits
            dump.collect(scratch / "dumps")
            return compiling.result()

        functions = _with_sizes(program.functions, settled) if settled else program.functions
        with compile_stage("writing weights") as progress:
            folder.write(output, module, _shown(program.weights, progress), functions, options.target, *described)


def _module(program: Program, options: Options, scratch: Path, text: str, key: str) -> bytes:
    """The cache's key is the IR, which holds no weight. So a model that differs only in its weights needs no IREE."""

    def compiled() -> bytes:
        return iree_compile.compile_module(program, options, scratch, text).read_bytes()

    def write_entry(entry: Path) -> None:
        folder.write(entry, compiled, {}, program.functions, options.target)

    if options.dump_dir:
        return compiled()
    return bytes(cache.load_or_build(key, write_entry).contents[MODULE])


@compile_stage("checking sizes")
def _with_sizes(functions: Mapping[str, Function], settled: Callable[[], Signature]) -> dict[str, Function]:
    """`functions` are the forms of one."""
    signature = dataclasses.replace(settled(), stateful=functions[MAIN].signature.stateful)
    return {name: dataclasses.replace(function, signature=signature) for name, function in functions.items()}


def _shown(weights: Mapping[str, Weight], progress: Progress) -> dict[str, Weight]:
    total = sum(weight.nbytes for weight in weights.values()) or 1

    def load(weight: Weight) -> Array:
        progress.advance(WEIGHTS_PERCENT * weight.nbytes / total)
        return weight.load()

    return {name: dataclasses.replace(each, load=functools.partial(load, each)) for name, each in weights.items()}
