"""Each matmul as a function of pure TOSA, which is the call's meaning."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.description import Matmul, Role
from scaledmm.ir import control, dialect
from scaledmm.ir.values import Value
from scaledmm.lowering.kernel import Kernel
from scaledmm.lowering.tosa import body, boundary, interface


def portable_kernel(matmul: Matmul) -> Kernel:
    """The kernel that calls the TOSA function. It serves every description that has no quantiser or empty size."""
    inner = interface.expressible(matmul)
    parameters = interface.parameters(inner)

    def compute(*values: Value) -> list[Value]:
        return [body.build(inner, dict(zip(parameters, values, strict=True)))]

    def build(symbol: str, arguments: Mapping[Role, Value]) -> Value:
        function = control.function(f"{symbol}_tosa", list(parameters.values()), compute, **dialect.tag(matmul))
        (result,) = control.call(function, boundary.enter(matmul, arguments))
        return boundary.leave(matmul, result)

    return Kernel("portable", build)
