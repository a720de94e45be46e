"""What a row of the table of ops says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.values import Value

# Takes the operation and its operands. Returns what replaces its results, as Torch values or builtin tensors.
Lowering = Callable[..., Value | Sequence[Value]]


@dataclass(frozen=True)
class Types:
    name: str
    members: frozenset[DType]


ANY = Types("any", frozenset(dtypes.TORCH_DTYPES))
NUMBERS = Types("all but FP4", ANY.members - {dtypes.E2M1})
FLOATS = Types("floats", frozenset((dtypes.F64, *dtypes.HIGH_PRECISION)))
PYTHON = Types("Python numbers", frozenset())


@dataclass(frozen=True)
class Condition:
    """On a call's arguments, which `holds` takes in the schema's order, as `TorchCall` gives them."""

    text: str
    holds: Callable[..., object]


@dataclass(frozen=True)
class Row:
    names: tuple[str, ...]  # the operator's overloads
    lowering: Lowering | None  # None leaves it to torch-mlir
    samples: tuple[str, ...]  # entries of PyTorch's OpInfo database, or the tests' own, whose samples reach it
    types: Types = NUMBERS
    condition: Condition | None = None
    on_cpus: Lowering | None = None  # takes the place of `lowering` there

    def accepts(self, call: TorchCall) -> bool:
        if any(tensor.dtype not in self.types.members for tensor in call.tensors):
            return False
        return self.condition is None or bool(self.condition.holds(*call.arguments))


def row(
    name: str,
    lowering: Lowering | None,
    overloads: str = "default",
    samples: str = "",
    types: Types = NUMBERS,
    condition: Condition | None = None,
    on_cpus: Lowering | None = None,
) -> Row:
    """`overloads` and `samples` are words. Without `samples`, the entry of the op's own name has them."""
    packet = name if "." in name else f"aten.{name}"
    names = tuple(packet if overload == "default" else f"{packet}.{overload}" for overload in overloads.split())
    return Row(names, lowering, tuple((samples or name).split()), types, condition, on_cpus)
