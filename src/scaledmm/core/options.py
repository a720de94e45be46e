"""The choices that a user makes for one compile."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from scaledmm.core.target import Target
from scaledmm.errors import InputError

TOSA_OPS = ("matmul_t_block_scaled", "matmul_t")  # what emitted TOSA is built on: the usual op, or its successor
# What the passes make: a compiled folder, the TOSA of the whole program, or that of its matmuls alone.
FOLDER, PROGRAM, MATMULS = GOALS = "folder", "program", "matmuls"
STAGES = ("torch", "described", "tosa", "bytes", "kernels", "iree")  # those of the table of passes
KERNELS = ("tuned", "portable")
V1_SCALES = ("swizzled", "unswizzled")


@dataclass(frozen=True)
class Options:
    target: Target
    kernels: str = "tuned"
    v1_scales: str | None = None  # the layout of the block scales of `aten._scaled_mm`, which cannot name its own
    dump_dir: Path | None = field(default=None, compare=False)  # it changes no result, and so no cache key
    stop_after: str | None = field(default=None, compare=False)  # a stage, whose IR is written in place of a module
    decode_entry: bool = False  # whether calls whose dynamic sizes are all 1 get a function of their own
    verify_passes: bool = True  # whether IREE verifies its IR after each of its passes, as well as on reading it
    fuses_b: bool = True  # whether a CPU's kernel may take in the quantiser of B; emitted TOSA has only A's
    trusts_scales: bool = False  # whether MX scales that are passed in are taken to be ordinary, as a timing's are
    goal: str = FOLDER
    tosa_cast: bool = False  # whether emitted TOSA rounds every MX activation by TOSA's own rule
    uses_matmul_t: bool = False  # whether emitted TOSA is built on the second of TOSA_OPS
    uses_resources: bool = False  # whether emitted TOSA names its weights as resources, in place of holding them

    def __post_init__(self) -> None:
        if self.kernels not in KERNELS:
            raise InputError(f"kernels is {self.kernels!r}; it must be {' or '.join(map(repr, KERNELS))}")
        check_v1_scales(self.v1_scales)

    @property
    def eager_v1_scales(self) -> str:
        """For running in eager what these options compile. Where both layouts fit, only a swizzle lets that compile."""
        return self.v1_scales or "swizzled"

    @property
    def quantises_b(self) -> bool:
        return self.fuses_b and self.target.backend == "cpu"


def check_v1_scales(given: object) -> None:
    if given is not None and given not in V1_SCALES:
        raise InputError(f"v1_scales is {given!r}; it must be {' or '.join(map(repr, V1_SCALES))}, or None")
