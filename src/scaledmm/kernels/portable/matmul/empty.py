"""The matmul with no products to sum: M, N or K is 0. TOSA has no empty tensors."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.matmul import Matmul, Role


def empty_kernel(matmul: Matmul) -> Kernel:
    def result(arguments: Mapping[Role, Value]) -> Value:
        shape = [tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 0)]
        element, bias = Type(matmul.result.storage), matmul.bias
        if 0 in (matmul.m, matmul.n):
            return tensors.empty(shape, element)
        if bias is None:
            return tensors.full(shape, 0, element)
        return tensors.generic(
            [(arguments[Role.BIAS], "n")],
            (tensors.empty(shape, element), "mn"),
            lambda value, _: codecs.encode(codecs.decode(value, bias), matmul.result),
        )

    return Kernel("empty", lambda _, arguments: [result(arguments)])
