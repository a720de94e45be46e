"""Embeds a compiled Triton kernel in the module as an executable of IREE's, and launches it."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from scaledmm.errors import CompilerError
from scaledmm.formats import dtypes
from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, INDEX, Type
from scaledmm.ir.values import Value, as_value, create, scalar_attribute, segments
from scaledmm.kernels.gpu import grids
from scaledmm.kernels.gpu.triton.compiler import Compiled, Source, compile_kernel
from scaledmm.targets.gpu import Gpu

_T = TypeVar("_T")
_R = TypeVar("_R")
_VARIANT = "triton"
_ALIGNMENT = 16  # the widest access, in bytes
_SCRATCH_ALIGNMENT = 128  # of a tensor descriptor. IREE promises less, so the kernel skips to the next multiple
_TENSOR_MEMORY = 512  # columns. Triton compiles a kernel that needs more to a trap
_FORMATS = {"cuda": ("cuda-nvptx-fb", "ptx"), "rocm": ("rocm-hsaco-fb", "hsaco")}
_FLOAT_TYPES = {
    dtypes.F32: "fp32",
    dtypes.BF16: "bf16",
    dtypes.F16: "fp16",
    dtypes.E4M3: "fp8e4nv",
    dtypes.E5M2: "fp8e5",
    dtypes.E4M3FNUZ: "fp8e4b8",
    dtypes.E5M2FNUZ: "fp8e5b16",
}


class _DoesNotFitError(Exception):
    pass


@dataclass(frozen=True)
class Input:
    tensor: Value  # of the storage type
    dtype: dtypes.DType

    @property
    def type(self) -> Type:
        return self.tensor.type


@dataclass(frozen=True)
class Output:
    shape: Sequence[Size]
    dtype: dtypes.DType

    @property
    def type(self) -> Type:
        return tensors.shaped(self.shape, Type(self.dtype.storage))


def launch(
    purpose: str,
    source: Source,
    gpu: Gpu,
    *,
    inputs: Mapping[str, Input],
    outputs: Mapping[str, Output],
    integers: Mapping[str, Size],
    constants: Mapping[str, object],
    grid: Sequence[grids.Blocks],
    warps: int,
    stages: int,
    tma: bool = False,
    specialised: bool = False,
    last_resort: bool = True,
) -> list[Value]:
    """Launches a kernel, which is defined on its first use, and returns the outputs.

    Keys name the kernel's parameters. The grid has up to three axes. An integer has 32 bits. `tma` says that the kernel
    makes tensor descriptors, and `specialised` that it asks for warp specialisation.
    """
    pointers: dict[str, Input | Output] = {**inputs, **outputs}
    divisors = {name: _alignment(pointer.type) for name, pointer in pointers.items()}
    divisors |= {name: math.gcd(size, _ALIGNMENT) for name, size in integers.items() if isinstance(size, int)}
    parameters = {name: _pointer_type(pointer.dtype) for name, pointer in pointers.items()}
    parameters |= dict.fromkeys(integers, "i32")
    target = {"backend": gpu.backend, "arch": gpu.arch, "warps": warps, "stages": stages}
    target |= {"tma": tma, "specialised": specialised}
    facts = target | {"parameters": parameters, "divisors": divisors, "constants": constants}
    symbol = grids.kernel_name(purpose, source.function, facts, grids.attributes(grid))
    spec = json.dumps(facts | {"name": symbol})
    kernel = compile_kernel(source, spec)
    too_large = kernel.shared_bytes > gpu.shared_kib * 1024 or kernel.tensor_memory > _TENSOR_MEMORY
    if not last_resort and (too_large or kernel.spilled_bytes):
        raise _DoesNotFitError
    if too_large:
        raise CompilerError(f"no tile of the kernel {purpose} fits the memory of {gpu.arch}; portable kernels avoid it")
    counts, results = [axis.launched for axis in grid], [*outputs.values()]
    if kernel.scratch_bytes:
        results.append(Output([math.prod(counts) * kernel.scratch_bytes + _SCRATCH_ALIGNMENT], dtypes.U8))
    # Triton appends pointers that go unused. IREE gives each integer a slot that is as wide.
    unused = kernel.parameters - len(inputs) - len(results) - len(integers)
    numbers = [as_value(size).to(I32) for size in (*integers.values(), *[0] * unused)]
    if not control.is_defined(symbol):
        layout = _layout(len(inputs), len(results), len(numbers))
        _define(
            symbol, grids.attributes(grid, kernel.shared_bytes), kernel, layout, _code(symbol, kernel, gpu, spec), gpu
        )
    entry = mlir.SymbolRefAttr.get([symbol, _VARIANT, symbol])
    arguments = [input.tensor for input in inputs.values()]
    return _dispatch(entry, [*counts, 1, 1][:3], numbers, arguments, results)[: len(outputs)]


def first_that_fits(tiles: Sequence[_T], build: Callable[[_T, bool], _R]) -> _R:
    """Only compiling shows whether a tile spills. `build(tile, last_resort)` passes its second argument to `launch`."""
    for tile in tiles[:-1]:
        with contextlib.suppress(_DoesNotFitError):
            return build(tile, False)
    return build(tiles[-1], True)


def _pointer_type(dtype: dtypes.DType) -> str:
    return "*" + _FLOAT_TYPES.get(dtype, "u8" if dtype.low_precision else dtype.storage)


def _alignment(type: Type) -> int:
    """IREE reads and writes a slice of rows where it lies, so a tensor is only as aligned as its rows."""
    row = math.prod(size or 1 for size in type.shape[1:]) * max(type.bits // 8, 1)
    return math.gcd(row, _ALIGNMENT)


def _layout(inputs: int, outputs: int, integers: int) -> mlir.Attribute:
    """IREE records a call's commands once only if every buffer may be bound later, which it calls Indirect."""
    flags = ['"ReadOnly|Indirect"'] * inputs + ["Indirect"] * outputs
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {each}>" for each in flags)
    return mlir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {integers}, bindings = [{bindings}], flags = Indirect>"
    )


def _code(symbol: str, kernel: Compiled, gpu: Gpu, spec: str) -> mlir.Attribute:
    """PTX starts with a comment that says what it was compiled from."""
    code = f"// {spec}\n".encode() + kernel.code if gpu.backend == "cuda" else kernel.code
    path, data = f"{symbol}.{_FORMATS[gpu.backend][1]}", f'dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
    return mlir.Attribute.parse(f'#hal.executable.object<{{path = "{path}", data = {data}}}>')


def _define(
    symbol: str, notes: Mapping[str, object], kernel: Compiled, layout: mlir.Attribute, code: mlir.Attribute, gpu: Gpu
) -> None:
    """An executable whose workload is its grid."""

    def export() -> None:
        operation = create(
            "hal.executable.export",
            regions=2,
            sym_name=symbol,
            ordinal=scalar_attribute(0, INDEX),
            layout=layout,
            workgroup_size=[scalar_attribute(size, INDEX) for size in (kernel.threads, 1, 1)],
            workgroup_local_memory=scalar_attribute(kernel.shared_bytes if gpu.backend == "cuda" else 0, INDEX),
        )
        types = [mlir.Type.parse("!hal.device"), INDEX, INDEX, INDEX]
        control.fill_region(operation.regions[0], types, lambda _, *grid: grid, "hal.return")

    def variant() -> None:
        target = mlir.Attribute.parse(f'#hal.executable.target<"{gpu.backend}", "{_FORMATS[gpu.backend][0]}">')
        operation = create("hal.executable.variant", regions=1, sym_name=_VARIANT, target=target, objects=[code])
        control.fill_region(operation.regions[0], [], export, "hal.executable.variant_end")

    with control.at_module_level():
        executable = create("hal.executable", regions=1, sym_name=symbol, sym_visibility="private", **notes)
    control.fill_region(executable.regions[0], [], variant, "hal.executable_end")


def _dispatch(
    entry: mlir.Attribute, grid: list[Size], numbers: list[Value], inputs: list[Value], outputs: list[Output]
) -> list[Value]:
    input_sizes = [size for tensor in inputs for size in tensors.dynamic(tensors.sizes(tensor))]
    output_sizes = [size for output in outputs for size in tensors.dynamic(output.shape)]
    operation = create(
        "flow.dispatch",
        [*map(as_value, grid), *numbers, *inputs, *input_sizes, *output_sizes],
        [output.type for output in outputs],
        entry_points=[entry],
        operandSegmentSizes=segments(len(grid), len(numbers) + len(inputs), len(input_sizes), len(output_sizes)),
    )
    return [Value(result) for result in operation.results]
