"""How long a program takes, whole and matmul by matmul, beside eager PyTorch."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from scaledmm import runtime
from scaledmm.comparison import probes
from scaledmm.comparison.lockstep import Lockstep
from scaledmm.core.options import Options
from scaledmm.core.weights import Array, Weight
from scaledmm.driver import pipeline
from scaledmm.formats import dtypes
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.ir import control, dialect
from scaledmm.ir.bindings import mlir, new_context
from scaledmm.ir.program import Program, origin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels import selection
from scaledmm.ops import registry
from scaledmm.ops.description import Argument
from scaledmm.ops.matmul import Matmul, Role, recipe_name
from scaledmm.runtime.host import aligned_copy
from scaledmm.runtime.stopwatch import median_seconds

Rows = Mapping[tuple[str, int], int]  # M, by layer and N


@dataclass(frozen=True)
class LayerTime:
    layer: str
    recipe: str
    sizes: tuple[int, int, int]
    kernel: str
    seconds: float
    unquantised_seconds: float  # of the faster of eager float32 and bfloat16, unquantised


def eager_run(trace: Trace, inputs: Sequence[torch.Tensor], options: Options) -> tuple[Callable[[], object], Rows]:
    """A function that runs the program in eager, and the number of rows that each matmul has on these inputs."""
    references, rows = probes.choose(trace).references, {}
    matmuls = {name for name, (op, _) in references.items() if op is registry.MATMUL}

    class Measuring(Lockstep):
        def run_node(self, n: Node) -> Any:
            result = super().run_node(n)
            if n.name in matmuls:
                rows[origin_of(n).layer, result.shape[-1]] = result.shape[:-1].numel()
            return result

    Measuring(trace, options.eager_v1_scales).outputs(inputs)
    return functools.partial(Lockstep(trace, options.eager_v1_scales).outputs, inputs), rows


def layer_times(source: Trace | Path, rows: Rows, options: Options, threads: int) -> list[LayerTime]:
    """Compiles each distinct matmul alone, and times it on made-up values. A size that nothing gives is 1.

    A quantised convolution is timed as the matmul of its patches.
    """
    program = pipeline.read(source, options)
    pipeline.describe(program, options)
    alone = functools.cache(lambda matmul: _time_alone(matmul, options, threads))
    wide, found = functools.cache(_time_unquantised), []
    for operation in program.operations(dialect.MATMUL, registry.QUANTISED_CONVOLUTION.ir_name):
        whole, layer = dialect.description_of(operation), origin(operation).layer
        matmul = whole if isinstance(whole, Matmul) else whole.matmul
        n = matmul.n or 1
        sizes = matmul.m or rows.get((layer, n), 1), n, matmul.k
        if 0 not in (*sizes, matmul.m, matmul.n):
            kernel = selection.choose(whole, options).label
            seconds = alone(replace(matmul, m=sizes[0], n=n))
            found.append(LayerTime(layer, recipe_name(matmul), sizes, kernel, seconds, wide(*sizes)))
    return found


def _time_alone(matmul: Matmul, options: Options, threads: int) -> float:
    program = Program(mlir.Module.create(mlir.Location.unknown(new_context())))
    constants = {Role.B, Role.B_SCALE} if matmul.b.constant else set()
    given = {role: argument for role, argument in matmul.arguments.items() if role not in constants}

    def main(*values: Value) -> list[Value]:
        arguments = dict(zip(given, values, strict=True))
        for role in constants & matmul.arguments.keys():
            argument, array = matmul.arguments[role], _made_up(matmul.arguments[role])
            program.weights[role.value] = Weight(argument.dtype, array.shape, array.view)
            arguments[role] = dialect.weight(role.value, tensor(argument.shape, argument.dtype))
        return [dialect.described(matmul, arguments, tensor((matmul.m, matmul.n), matmul.result))]

    with program.editing(), mlir.InsertionPoint(program.module.body):
        control.function("main", [tensor(item.shape, item.dtype) for item in given.values()], main, public=True)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as folder:
        pipeline.build(program, options, Path(folder))
        executable = runtime.open_executable(folder, threads)
        pairs = zip(given.values(), executable.signature().inputs, strict=True)
        inputs = [_made_up(argument).view(spec.dtype.numpy) for argument, spec in pairs]
        return median_seconds(lambda: executable.run(inputs))


def _made_up(argument: Argument) -> Array:
    """Ordinary numbers: subnormal ones are slow on some CPUs."""
    array = np.empty([size or 0 for size in argument.shape], argument.dtype.numpy)
    array.view(np.uint8)[...] = 127 if argument.dtype == dtypes.E8M0 else 0x3C
    return aligned_copy(array)


def _time_unquantised(m: int, n: int, k: int) -> float:
    operands = ((torch.ones(m, k, dtype=t), torch.ones(n, k, dtype=t).t()) for t in (torch.float32, torch.bfloat16))
    return min(median_seconds(functools.partial(torch.mm, a, b)) for a, b in operands)
