"""How many blocks a kernel is launched with, as IR and as the text that `inspect` shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir.program import Program
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value
from scaledmm.kernels.kernel import kernel_name as kernel_name
from scaledmm.runtime.artifact.manifest import Launch

_GRID, SHARED_BYTES = "scaledmm.grid", "scaledmm.shared_bytes"  # attributes of an executable


@dataclass(frozen=True)
class Blocks:
    """Along one axis of a grid."""

    count: Size
    text: str

    def __mul__(self, other: Blocks) -> Blocks:
        count = self.count * other.count
        factors = [each.text for each in (self, other) if each.text != "1"]
        return Blocks(count, str(count) if isinstance(count, int) else "*".join(factors))

    def at_most(self, limit: int) -> Blocks:
        if isinstance(self.count, int):
            return blocks(min(self.count, limit))
        return Blocks(self.count.min(limit), f"min({self.text},{limit})")

    @property
    def launched(self) -> Size:
        """Drivers refuse an empty grid, so a kernel with a dynamic size must expect one block too many."""
        return self.count.max(1) if isinstance(self.count, Value) else self.count


def blocks(size: Size, tile: int = 1, name: str = "") -> Blocks:
    """One for each `tile` of a size, which is called `name` if it is dynamic."""
    if isinstance(size, int):
        return Blocks(count := ceil_div(size, tile), str(count))
    return Blocks(size, name) if tile == 1 else Blocks(ceil_div(size, tile), f"({name}/{tile})")


def attributes(grid: Sequence[Blocks], shared_bytes: int = 0) -> dict[str, object]:
    return {_GRID: " x ".join(axis.text for axis in grid), SHARED_BYTES: shared_bytes}


def of_kernels(program: Program) -> dict[str, Launch]:
    executables = [op.attributes for op in program.operations("stream.executable", "hal.executable")]
    return {x["sym_name"].value: Launch(x[_GRID].value, x[SHARED_BYTES].value) for x in executables if _GRID in x}
