"""One use of an op, and the call of its kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scaledmm.core.options import Options
from scaledmm.errors import Origin
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import Inline, Site
from scaledmm.kernels.selection import Choice
from scaledmm.ops import registry


@dataclass(frozen=True)
class Binding:
    """One use of an op, as its binder gets it."""

    program: Program
    options: Options
    description: Any
    given: dict[Any, Value]  # the op's operands
    where: Origin
    choice: Choice
    functions: dict[object, mlir.Operation]  # of this op, so far
    site: Site

    def call(self, arguments: Mapping[Any, Value]) -> list[Value]:
        """Calls the kernel's function, which is defined on its first use."""
        kernel, types = self.choice.kernel, tuple(value.type for value in arguments.values())
        if isinstance(build := kernel.build, Inline):
            return build.build(self.site, arguments)
        if (key := (self.choice.computes, types)) not in self.functions:
            symbol = f"scaledmm_{registry.of_description(self.description).name}_{len(self.functions)}"
            self.functions[key] = control.function(
                symbol, types, lambda *values: build(symbol, dict(zip(arguments, values, strict=True)))
            )
        return control.call(self.functions[key], list(arguments.values()))
