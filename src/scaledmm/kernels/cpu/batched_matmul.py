"""`torch.bmm` on a CPU, summed in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from scaledmm.core.target import Target
from scaledmm.ir import tensors
from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.access import load_up_to
from scaledmm.kernels.cpu.gemm import Gemm, Put, encode, engine_for, left_operand
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.batched_matmul import BatchedMatmul


def select(product: BatchedMatmul, target: Target) -> Kernel:
    engine = engine_for(isa.best_for(target), product.dtype, product.k)
    return Kernel(f"{engine.isa.name} {engine.name}", functools.partial(_build, product, engine))


def _build(product: BatchedMatmul, engine: Floats | Pairs, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    (batch, m, k), n, dtype = tensors.sizes(given["a"]), tensors.dim(given["b"], 2), product.dtype

    def body(m: Size, n: Size, k: Size, a: Buffer, b: Buffer, result: Buffer) -> None:
        gemm = Gemm(engine, m, n, k)
        matrix = gemm.item()

        def read(column: Value) -> Callable[[Value, Put], None]:
            return lambda row, put: put(
                0, codecs.decode(load_up_to(b, (matrix * k + row) * n, column, gemm.panel, n), dtype)
            )

        gemm.run(a, matrix, read, lambda row, sums: encode(engine, sums, dtype), result)

    inputs, output = [left_operand(engine, given["a"], dtype, k), given["b"]], ([batch, m, n], given["b"].type.element)
    return dispatch(f"{symbol}_multiply", Gemm(engine, m, n, k).grid(batch), [m, n, k], inputs, [output], body)
