"""The TOSA functions of a module: one for each distinct description, defined when it is first asked for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scaledmm.ir import control, dialect, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class Tosa:
    """An op's TOSA. Each function takes a description first, and a last `bool` asks for `tosa.matmul_t`."""

    fault: Callable[[Any], str | None]  # why TOSA cannot say the op
    parameters: Callable[[Any, bool], Mapping[Any, Type]]
    build: Callable[[Any, Mapping[Any, Value], bool], Value]  # emits the body, on those parameters
    enter: Callable[[Any, Mapping[Any, Value]], list[Value]]  # makes them from a kernel's arguments

    def function(self, description: Description, successor: bool = False) -> mlir.Operation:
        """In the module that is being built into."""
        meaning = description.meaning
        parameters, tag = self.parameters(meaning, successor), dialect.tag(meaning)
        types = [type.build() for type in parameters.values()]
        for each in control.enclosing_module().regions[0].blocks[0].operations:
            if is_function_of(each.operation, meaning) and list(control.type_of(each).inputs) == types:
                return each.operation

        def compute(*values: Value) -> list[Value]:
            return [self.build(meaning, dict(zip(parameters, values, strict=True)), successor)]

        symbol = next(name for i in itertools.count() if not control.is_defined(name := f"scaledmm_tosa_{i}"))
        function = control.function(symbol, types, compute, **tag)
        tosa_checksums.seal_function(function)
        return function


@dataclass(frozen=True)
class CachedTosa:
    """The TOSA of an op that keeps a cache. It is written only for export, where each cache is a variable."""

    caches: Callable[[Any], Mapping[str, Argument]]  # in the order of the op's own
    build: Callable[[Any, Mapping[str, Value]], tuple[Value, dict[str, Value]]]  # the result, and the new caches
    says: Callable[[Any], bool]  # whether it has TOSA for this description


def is_function_of(operation: mlir.Operation, description: Description) -> bool:
    """Whether it is the TOSA function of `description`, as that was built."""
    found, wanted = operation.attributes.get(dialect.DESCRIPTION), dialect.tag(description.meaning)[dialect.DESCRIPTION]
    return found is not None and found == wanted and tosa_checksums.is_intact(operation)
