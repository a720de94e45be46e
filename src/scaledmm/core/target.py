"""What every stage knows about a target."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core.tuning import Tuned


@dataclass(frozen=True)
class Target:
    backend: str  # cpu, cuda, rocm or vulkan
    arch: str  # such as znver4, sm_90 or gfx950
    iree_flags: tuple[str, ...]
    features: frozenset[str] = frozenset()  # what the module needs of a CPU, by LLVM's names
    tuning: tuple[Tuned, ...] = ()  # the user's measured tiles

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.arch}" if self.arch else self.backend
