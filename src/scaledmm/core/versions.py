"""The versions of scaledmm and of the tools that it compiles with."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterable

from scaledmm import __version__

TOOLCHAIN = ("torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime")


def installed(packages: Iterable[str] = TOOLCHAIN) -> dict[str, str]:
    """Without the packages that are missing."""
    versions = {"scaledmm": __version__}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
