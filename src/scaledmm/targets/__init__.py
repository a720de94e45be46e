"""The targets that scaledmm compiles for, by name."""

from __future__ import annotations

from scaledmm.core.target import Target
from scaledmm.errors import InputError
from scaledmm.targets import cpu, gpu

__all__ = ["Target", "resolve"]


def resolve(name: str) -> Target:
    """The target that a name such as `cpu`, `cuda:sm_90` or `h100` stands for."""
    if not isinstance(name, str):
        raise InputError(f"the target must be a name such as 'cpu' or 'cuda:sm_90', not {name!r}")
    spelled = name.strip().lower()
    target = cpu.find(spelled) or gpu.find(spelled)
    if target is None:
        raise InputError(f"unknown target {name!r}; `scaledmm targets` lists the known ones")
    return target
