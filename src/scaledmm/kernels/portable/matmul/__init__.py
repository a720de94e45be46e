"""Each matmul as a function of pure TOSA, which is the call's meaning."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from scaledmm.ir import control, dialect
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.portable.matmul import body, boundary, interface
from scaledmm.kernels.portable.matmul.empty import empty_kernel
from scaledmm.ops.matmul import Matmul, Role


def portable_kernel(matmul: Matmul) -> Kernel:
    """The kernel that calls the TOSA function. It serves every description that has no quantiser."""
    return empty_kernel(matmul) if matmul.is_empty else Kernel("portable", functools.partial(build, matmul))


def build(matmul: Matmul, symbol: str, arguments: Mapping[Role, Value]) -> list[Value]:
    inner = interface.expressible(matmul)
    parameters = interface.parameters(inner)

    def compute(*values: Value) -> list[Value]:
        return [body.build(inner, dict(zip(parameters, values, strict=True)))]

    function = control.function(f"{symbol}_tosa", list(parameters.values()), compute, **dialect.tag(matmul))
    (result,) = control.call(function, boundary.enter(matmul, arguments))
    return [boundary.leave(matmul, result)]
