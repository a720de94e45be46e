"""The kernel that runs a matmul's TOSA function."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import control
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.portable.matmul.empty import empty_kernel
from scaledmm.kernels.tosa import boundary, matmuls
from scaledmm.ops.matmul import Matmul, Role


def portable_kernel(matmul: Matmul) -> Kernel:
    """It serves every description that has no quantiser."""
    return empty_kernel(matmul) if matmul.is_empty else Kernel("portable", lambda _, given: [product(matmul, given)])


def product(matmul: Matmul, arguments: Mapping[Role, Value]) -> Value:
    (result,) = control.call(matmuls.TOSA.function(matmul), boundary.enter(matmul, arguments))
    return boundary.leave(result, matmul.result)
