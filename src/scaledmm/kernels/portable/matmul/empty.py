"""The matmul with no products to sum: M, N or K is 0. TOSA has no empty tensors."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value
from scaledmm.kernels import epilogue
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.matmul import Matmul, Role


def empty_kernel(matmul: Matmul) -> Kernel:
    def result(arguments: Mapping[Role, Value]) -> Value:
        shape = [tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 0)]
        if 0 in (matmul.m, matmul.n):
            return tensors.empty(shape, Type(matmul.result.storage))
        return epilogue.finished_tensor(matmul, shape, tensors.full(shape, 0, F32), arguments.get(Role.BIAS))

    return Kernel("empty", lambda _, arguments: [result(arguments)])
