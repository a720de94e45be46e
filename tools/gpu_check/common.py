"""What the checks on the GPU machine share."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from support.calls import Call, swizzled
from support.expectations import assert_finite_and_distinct
from support.gpu.transfers import moved

import scaledmm
from scaledmm.reference.product import Exact

NOT_RUN, WRONG = "-", "WRONG"
_CHECKED_ROWS = 64  # of a large result, evenly spaced


def load(model: dict) -> Any:
    return scaledmm.load(Path(__file__).parent / model["folder"])


def torch_shares_the_gpu(model: dict) -> bool:
    return model["backend"] == ("rocm" if torch.version.hip else "cuda") and torch.cuda.is_available()


def shape(call: Call) -> str:
    return f"{len(call.a)} x {len(call.b)} x {call.k}"


def judged(error: float, limit: float = 1) -> str:
    return f"{error:.2g}" if error <= limit else f"{error:.2g} {WRONG}"


class Expected:
    """Some rows of a call's exact result, with the wider bound of a kernel that states one."""

    def __init__(self, call: Call, sum_error: float) -> None:
        self._rows, product = slice(None, None, len(call.a) // _CHECKED_ROWS | 1), call.product()
        a = replace(product.a, elements=call.a[self._rows], scales=product.a.scales[self._rows])
        self.exact: Exact = replace(product, a=a).exact(sum_error)
        assert_finite_and_distinct(self.exact.value, call)

    def rows(self, result: torch.Tensor) -> torch.Tensor:
        return moved(result, "cpu")[self._rows]

    def error(self, result: torch.Tensor) -> float:
        """As a share of the bound."""
        return self.exact.errors(self.rows(result)).max().item()

    def error_of_eager(self, eager: Callable[[], torch.Tensor] | None) -> str:
        return f"{self.error(eager()):.2g}" if eager else NOT_RUN


def eager_on_gpu(call: Call) -> Callable[[], torch.Tensor] | None:
    """The call on new copies of its tensors. None if PyTorch has no kernel for it here."""
    if not torch.cuda.is_available():
        return None
    if torch.version.cuda and call.scale_a[0].itemsize == 1 and not call.swizzle:
        scale_a, scale_b = ([swizzled(first, 1), *rest] for first, *rest in (call.scale_a, call.scale_b))
        call = replace(call, scale_a=scale_a, scale_b=scale_b, swizzle=1)

    def scales(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [moved(x.t().contiguous()).t() if "128" in call.recipe else moved(x) for x in tensors]

    try:
        bias = None if call.bias is None else moved(call.bias)
        there = replace(call, a=moved(call.a), b=moved(call.b), bias=bias)
        there = replace(there, scale_a=scales(call.scale_a), scale_b=scales(call.scale_b))
        there.run()
    except (RuntimeError, ValueError, TypeError) as error:
        print(f"eager does not run {call}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None
    return there.run
