"""From a matmul's float32 sums to its stored result: the factors, then the bias, then one rounding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from scaledmm.ir import tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.ops.matmul import Matmul


def finished(matmul: Matmul, total: Value, factors: Sequence[Value], bias: Value | None) -> Value:
    """On scalars or vectors. The factors meet first, so that a huge one and a tiny one cancel.

    They may be float64, for a product that lies outside float32. `bias` is decoded.
    """
    if factors:
        total = (total.to(factors[0].type.element) * functools.reduce(operator.mul, factors)).to(F32)
    return codecs.encode(total if bias is None else total + bias, matmul.result)


def finished_tensor(
    matmul: Matmul, shape: Sequence[Size], sums: Value, bias: Value | None, factors: Sequence[Value] = ()
) -> Value:
    """Of sums of the shape [M, N]. The stored bias and each of the factors have N entries."""

    def element(total: Value, *rest: Value) -> Value:
        term = codecs.decode(rest[len(factors)], matmul.bias) if matmul.bias else None
        return finished(matmul, total, rest[: len(factors)], term)

    inputs = [(sums, "mn"), *((columns, "n") for columns in (*factors, bias) if columns is not None)]
    return tensors.generic(inputs, (tensors.empty(shape, Type(matmul.result.storage)), "mn"), element)
