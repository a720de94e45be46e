"""The targets that scaledmm compiles for, by name."""

from __future__ import annotations

import dataclasses
import os
import re

from scaledmm.core.target import Target
from scaledmm.core.tuning import read_tuning
from scaledmm.errors import InputError
from scaledmm.targets import cpu, gpu

__all__ = ["Target", "device_index", "resolve"]


def resolve(name: str, device: int | None = None, tuning: str | os.PathLike[str] | None = None) -> Target:
    """The target that a name such as `cpu`, `cuda:sm_90` or `h100` stands for, where `cuda` is the GPU `device`."""
    if not isinstance(name, str):
        raise InputError(f"the target must be a name such as 'cpu' or 'cuda:sm_90', not {name!r}")
    spelled = name.strip().lower()
    target = cpu.find(spelled) or gpu.find(spelled, device or 0)
    if target is None:
        raise InputError(f"unknown target {name!r}; `scaledmm targets` lists the known ones")
    if not isinstance(tuning, (str, os.PathLike, type(None))):
        raise InputError(f"tuning must be the path of a table from the GPU check, not a {type(tuning).__name__}")
    return target if tuning is None else dataclasses.replace(target, tuning=read_tuning(tuning, target.name))


def device_index(device: object) -> int | None:
    """The index that `device=` asks for, as a number or as PyTorch spells it."""
    if device is None:
        return None
    found = re.fullmatch(r"(?:(?:cuda|rocm|vulkan):)?([0-9]+)", str(device).strip().lower())
    if found is None:
        raise InputError(f"device is {device!r}; it must be a GPU's index, such as 1 or 'cuda:1'")
    return int(found[1])
