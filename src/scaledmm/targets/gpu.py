"""GPU targets."""

from __future__ import annotations

from scaledmm.targets.target import Target

_TARGETS: dict[str, Target] = {}


def find(name: str) -> Target | None:
    return _TARGETS.get(name)
