"""The kernel that runs a matmul's TOSA function."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import control, tensors
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value
from scaledmm.kernels import epilogue
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.tosa import boundary, matmuls
from scaledmm.ops.matmul import Matmul, Role


def portable_kernel(matmul: Matmul) -> Kernel:
    """It serves every description that has no quantiser."""
    return _empty_kernel(matmul) if matmul.is_empty else Kernel("portable", lambda _, given: [product(matmul, given)])


def product(matmul: Matmul, arguments: Mapping[Role, Value]) -> Value:
    (result,) = control.call(matmuls.TOSA.function(matmul), boundary.enter(matmul, arguments))
    return boundary.leave(result, matmul.result)


def _empty_kernel(matmul: Matmul) -> Kernel:
    """M, N or K is 0, so there are no products to sum. TOSA has no empty tensors."""

    def result(arguments: Mapping[Role, Value]) -> Value:
        shape = [tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 0)]
        if 0 in (matmul.m, matmul.n):
            return tensors.empty(shape, Type(matmul.result.storage))
        return epilogue.finished_tensor(matmul, shape, tensors.full(shape, 0, F32), arguments.get(Role.BIAS))

    return Kernel("empty", lambda _, arguments: [result(arguments)])
