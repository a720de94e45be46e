"""CPU targets."""

from __future__ import annotations

from scaledmm.targets.target import Target

_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


def find(name: str) -> Target | None:
    return Target("cpu", "host", (*_FLAGS, "--iree-llvmcpu-target-cpu=host")) if name == "cpu" else None
