"""Opening a check's model, and judging its results and PyTorch's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm.gpu_check.calls import Call, swizzled
from scaledmm.gpu_check.report import NOT_RUN, WRONG
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.loading import load

Rows = Iterator[Sequence[object]]
MODEL, EXPECTED = "model", "expected.pt"  # in the folder of a check
_CHECKED_ROWS = 64  # of a large result, evenly spaced


class Built:
    """What was compiled for a check."""

    def __init__(self, path: Path) -> None:
        self._path, manifest = path, folder.read(path / MODEL).manifest
        self.kernels = ", ".join(dict.fromkeys(call["kernel"] for call in manifest.calls))
        self.sum_errors = [call.get("sum_error", 0.0) for call in manifest.calls]
        self._backend = manifest.target.backend

    @functools.cached_property
    def model(self) -> Any:
        return load(self._path / MODEL)

    def expected(self) -> Any:
        return torch.load(self._path / EXPECTED)

    @property
    def shares_the_gpu_with_torch(self) -> bool:
        return self._backend == ("rocm" if torch.version.hip else "cuda") and torch.cuda.is_available()


def moved(tensor: Tensor, device: str = "cuda") -> Tensor:
    """By a plain copy, which needs none of PyTorch's kernels."""
    return tensor.view(torch.uint8).to(device).view(tensor.dtype) if tensor.itemsize == 1 else tensor.to(device)


def distance(got: Tensor, expected: Tensor) -> float:
    """As a share of the expected norm."""
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def judged(error: float) -> str:
    """`error` is a share of its limit. NaN is wrong."""
    return f"{error:.2g}" if error <= 1 else f"{error:.2g} {WRONG}"


def attempted(what: str, function: Callable[[], Any]) -> Any:
    """PyTorch lacks many kernels on many GPUs, which is no failure of a check. Then the result is None."""
    try:
        return function()
    except (RuntimeError, ValueError, TypeError) as error:
        print(f"{what} does not run here ({NOT_RUN}): {str(error).strip().splitlines()[:1]}", file=sys.stderr)
        return None


class Expected:
    """Some rows of a call's exact result, with the wider bound of a kernel that states one."""

    def __init__(self, call: Call, sum_error: float) -> None:
        self._rows, product = slice(None, None, len(call.a) // _CHECKED_ROWS | 1), call.product()
        assert product.a.scales is not None
        a = replace(product.a, elements=call.a[self._rows], scales=product.a.scales[self._rows])
        self._exact = replace(product, a=a).exact(sum_error)
        assert self._exact.value.isfinite().double().mean() >= 0.5, f"{call} gives too few numbers to show anything"

    def error(self, result: Tensor) -> float:
        """As a share of the bound."""
        return self._exact.errors(moved(result, "cpu")[self._rows]).max().item()


def on_gpu(call: Call) -> Call:
    """New copies of its tensors, in the layouts that PyTorch's kernels take."""
    if torch.version.cuda and call.scale_a[0].itemsize == 1 and not call.swizzle:
        scale_a, scale_b = ([swizzled(first, 1), *rest] for first, *rest in (call.scale_a, call.scale_b))
        call = replace(call, scale_a=scale_a, scale_b=scale_b, swizzle=1)

    def scales(tensors: list[Tensor]) -> list[Tensor]:
        return [moved(x.t().contiguous()).t() if "128" in call.recipe else moved(x) for x in tensors]

    there = replace(call, a=moved(call.a), b=moved(call.b), bias=None if call.bias is None else moved(call.bias))
    return replace(there, scale_a=scales(call.scale_a), scale_b=scales(call.scale_b))
