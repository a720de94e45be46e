"""The choices that a user makes for one compile."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from scaledmm.core.target import Target
from scaledmm.errors import InputError

TOSA_OPS = ("matmul_t_block_scaled", "matmul_t")  # what emitted TOSA is built on: the usual op, or its successor
KERNELS = ("tuned", "portable")
V1_SCALES = ("swizzled", "unswizzled")


@dataclass(frozen=True)
class Options:
    target: Target
    kernels: str = "tuned"
    v1_scales: str = "swizzled"  # the layout of the block scales of `aten._scaled_mm`, which cannot name its own
    dump_dir: Path | None = field(default=None, compare=False)  # it changes no result, and so no cache key
    decode_entry: bool = False  # whether calls whose dynamic sizes are all 1 get a function of their own
    verify_passes: bool = True  # whether IREE verifies its IR after each of its passes, as well as on reading it
    fuses_b: bool = True  # whether a CPU's kernel may take in the quantiser of B; emitted TOSA has only A's

    def __post_init__(self) -> None:
        for name, allowed in (("kernels", KERNELS), ("v1_scales", V1_SCALES)):
            if (given := getattr(self, name)) not in allowed:
                raise InputError(f"{name} is {given!r}; it must be {' or '.join(map(repr, allowed))}")

    @property
    def quantises_b(self) -> bool:
        return self.fuses_b and self.target.backend == "cpu"
