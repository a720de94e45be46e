"""From calls in the IR to descriptions, or to the reasons why there is none."""

from scaledmm.verifiers.calls import describe_calls, verify
from scaledmm.verifiers.verdicts import Call

__all__ = ["Call", "describe_calls", "verify"]
