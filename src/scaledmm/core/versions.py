"""The versions of scaledmm and of the packages that it works with."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterable

from scaledmm import __version__
from scaledmm.errors import InputError, needing

TOOLCHAIN = ("torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime")


def installed(packages: Iterable[str] = TOOLCHAIN) -> dict[str, str]:
    """Without the packages that are missing."""
    versions = {"scaledmm": __version__}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def require_tokenizers() -> None:
    """Its 1.0 has another interface, and on a light install pip never sees our pin."""
    with needing("text", "'tokenizers<1'"):
        from tokenizers import __version__ as version
    if not version.startswith("0."):
        raise InputError(f"text cannot use tokenizers {version}; install 'tokenizers<1'")
