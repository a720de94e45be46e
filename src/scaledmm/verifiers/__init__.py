"""PyTorch's rules for each call, and the diagnostics of those that break them. Nothing here changes a program."""

from scaledmm.verifiers.findings import examine, require_valid, verify
from scaledmm.verifiers.verdicts import Call

__all__ = ["Call", "examine", "require_valid", "verify"]
