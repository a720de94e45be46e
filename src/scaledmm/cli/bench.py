"""Time a program or a checkpoint, whole and layer by layer, beside eager PyTorch; or time a compiled model.

Each matmul is compiled alone with its activation's quantiser, so its weight may stay in the cache, and is set beside
the same product in eager, unquantised. The other ops of each layer are compiled alone too. Without --input, a program
runs on the inputs that it was exported with, and a compiled model or an .mlir file on zeros.

Example:
  scaledmm bench mlp.pt2 --threads 1
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from scaledmm.cli import common
from scaledmm.core import tables
from scaledmm.core.signature import MAIN

if TYPE_CHECKING:
    from scaledmm.comparison.parts import PartTime
    from scaledmm.comparison.timing import LayerTime
    from scaledmm.runtime.executable import Executable

_HEADER = ("layer", "recipe", "MxNxK", "kernel", "ms", "eager unquantised ms", "speed-up")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2, .mlir or .tosa file, a checkpoint, or a compiled folder")
    common.add_options(parser)
    parser.add_argument("--input", metavar="IN", type=Path, action="append", help="inputs in a file, as for run")
    parser.add_argument("--threads", metavar="N", type=int, help="how many CPU threads to use (default: all cores)")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm import runtime
    from scaledmm.runtime import workers
    from scaledmm.runtime.llm import settings

    threads = workers.count(arguments.threads)
    if not common.is_compiled(arguments):
        _bench_source(arguments, threads)
        return 0
    executable = runtime.open_executable(arguments.source, threads)
    if (
        settings.is_language_model(executable.folder)
        and not arguments.input
        and MAIN in executable.folder.manifest.functions
    ):
        print(*_generating(executable), sep="\n")
    else:
        print(_whole(executable, _on_files_or_zeros(executable, arguments.input)))
    print("For each layer, and for eager, give the source that it was compiled from.")
    return 0


def _bench_source(arguments: argparse.Namespace, threads: int) -> None:
    options, source = common.options(arguments), common.source(arguments)

    import torch

    from scaledmm.comparison import inputs, parts, timing
    from scaledmm.driver import pipeline
    from scaledmm.runtime.stopwatch import median_seconds
    from scaledmm.targets import gpu

    gpu.check_device(options.target.name)
    torch.set_num_threads(threads)
    if pipeline.is_mlir(source):
        executable = pipeline.compile_executable(source, options, threads)
        seconds = _on_files_or_zeros(executable, arguments.input)
        print(*_table(timing.layer_times(source, {}, options, threads)), _whole(executable, seconds), sep="\n")
        return
    trace = pipeline.trace(source, options)
    tensors = inputs.from_files(trace, arguments.input) if arguments.input else inputs.from_call(trace, None, None)
    executable = pipeline.compile_executable(trace, options, threads)
    seconds = median_seconds(lambda: executable.run(tensors))
    eager, rows = timing.eager_run(trace, tensors, options)
    layers, others = (
        timing.layer_times(trace, rows, options, threads),
        parts.part_times(trace, tensors, options, threads),
    )
    print(*_table(layers), *_others(others), *_totals(layers, others, seconds), _whole(executable, seconds), sep="\n")
    slower = median_seconds(eager)
    print(f"Eager takes {slower * 1e3:.3f} ms, {slower / seconds:.1f} times as long, with scaledmm.emulate() in place.")


def _generating(executable: Executable) -> Iterator[str]:
    """Zeros are no tokens of a sequence, unless there is just one. An encoder-decoder first needs its source."""
    import numpy as np

    from scaledmm.runtime.llm.settings import ENCODE
    from scaledmm.runtime.stopwatch import median_seconds

    if signature := executable.folder.manifest.signatures().get(ENCODE):
        shapes = signature.example_shapes()
        source = list(map(np.zeros, shapes, (spec.dtype.numpy for spec in signature.inputs)))
        seconds = median_seconds(lambda: executable.run(source, function=ENCODE))
        yield _whole(executable, seconds, f"Encoding a source of shape {list(shapes[0])}")
    token = [np.zeros(1, np.int64) for _ in executable.signature().inputs]
    yield _whole(executable, median_seconds(lambda: executable.run(token, checked=True)), "The first token")


def _on_files_or_zeros(executable: Executable, files: list[Path] | None) -> float:
    import numpy as np

    from scaledmm.runtime import host, tensor_files
    from scaledmm.runtime.stopwatch import median_seconds

    specs = executable.signature().inputs
    zeros = map(np.zeros, executable.signature().example_shapes(), (spec.dtype.numpy for spec in specs))
    arrays = [host.aligned_copy(array) for array in (tensor_files.read_inputs(files, specs) if files else zeros)]
    return median_seconds(lambda: executable.run(arrays))


def _whole(executable: Executable, seconds: float, what: str = "The whole model") -> str:
    threads = f"{executable.threads} thread{'s' * (executable.threads > 1)}"
    return f"{what} takes {seconds * 1e3:.3f} ms on {executable.folder.manifest.target.name}, with {threads}."


def _table(layers: list[LayerTime]) -> list[str]:
    def cells(row: LayerTime) -> tuple[str, ...]:
        times = (
            f"{row.seconds * 1e3:.3f}",
            f"{row.unquantised_seconds * 1e3:.3f}",
            f"{row.unquantised_seconds / row.seconds:.2f}",
        )
        return row.layer or "-", row.recipe, "x".join(map(str, row.sizes)), row.kernel, *times

    return [*tables.aligned([_HEADER, *map(cells, layers)]), ""] if layers else []


def _others(parts: list[PartTime]) -> list[str]:
    rows = [
        (part.layer or "-", part.kind, f"{part.seconds * 1e3:.3f}", f"{part.eager_seconds * 1e3:.3f}") for part in parts
    ]
    return [*tables.aligned([("layer", "kind", "ms", "eager ms"), *rows]), ""] if rows else []


def _totals(layers: list[LayerTime], parts: list[PartTime], whole: float) -> list[str]:
    """What is left over may be negative: in the whole model, IREE fuses some parts, and none pays for a call."""
    totals = defaultdict(float, matmul=sum(layer.seconds for layer in layers))
    for part in parts:
        totals[part.kind] += part.seconds
    kinds = [*sorted(totals.items(), key=lambda item: -item[1]), ("left over", whole - sum(totals.values()))]
    rows = [(kind, f"{seconds * 1e3:.3f}", f"{seconds / whole:.0%}") for kind, seconds in kinds]
    return [*tables.aligned([("kind", "ms", "share"), *rows]), ""]
