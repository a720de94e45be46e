"""`emulate`: eager PyTorch with every recipe, on a CPU."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from scaledmm import patches
from scaledmm.core.options import check_v1_scales
from scaledmm.reference import contract, eager, grouped_contract


class _Override:
    """The replaced CPU kernels. They belong to the process, so they stay while any thread has a block open.

    A dispatch mode would be simpler, but does not see the ops that torchao's tensor subclasses call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[object, tuple[int, str | None]] = {}  # thread and v1_scales, the innermost last
        self._library = contextlib.ExitStack()

    @contextlib.contextmanager
    def block(self, v1_scales: str | None) -> Iterator[None]:
        token = object()
        with self._lock:
            if not self._blocks:
                self._install()
            self._blocks[token] = (threading.get_ident(), v1_scales)
        try:
            yield
        finally:
            with self._lock:
                del self._blocks[token]
                if not self._blocks:
                    self._library.close()

    def _install(self) -> None:
        library = self._library.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op in eager.OPS:
                library.impl(op, functools.partial(self._run, op), "CPU", allow_override=True)
                library.impl(op.overloadpacket.out, functools.partial(self._run_into, op), "CPU", allow_override=True)
            for op, kernel in grouped_contract.KERNELS.items():
                library.impl(op, kernel, "CPU", allow_override=True)
            if hasattr(torch.ops.aten, "_scaled_addmm"):  # newer than torch 2.14
                library.impl("_scaled_addmm", contract.scaled_addmm, "CPU", allow_override=True)
                library.impl("_scaled_addmm_", _scaled_addmm_in_place, "CPU", allow_override=True)
        self._library.enter_context(patches.torchao_without_a_gpu())

    def _run(self, op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._lock:
            blocks = list(self._blocks.values())
        own = [block for block in blocks if block[0] == threading.get_ident()]
        _, v1_scales = (own or blocks or [(0, None)])[-1]
        return eager.run(op, args, kwargs, "swizzled" if op is eager.V1 and _is_called_by_torchao() else v1_scales)

    def _run_into(self, op: Any, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        result = self._run(op, *eager.arguments_for_out(op, args, kwargs, out))
        return out.resize_(result.shape).copy_(result)


_OVERRIDE = _Override()


def _scaled_addmm_in_place(addend: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return addend.copy_(contract.scaled_addmm(addend, *args, **kwargs))


def _is_called_by_torchao() -> bool:
    """In eager no graph shows a swizzle, but torchao's own calls always have one."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((package for package in packages if package not in ("torch", "scaledmm")), "") == "torchao"


def emulate(*, v1_scales: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside this block, `F.scaled_mm`, `F.scaled_grouped_mm` and their older ops take every recipe on any CPU thread.

    Calls that PyTorch can run keep PyTorch's result; the others get the reference's. `v1_scales` is the layout of
    the block scales of `torch._scaled_mm`, where their shapes fit both: "swizzled" or "unswizzled".

    If torchao's FP8 and NVFP4 configs have been imported, `quantize_` takes them here without a GPU.
    """
    check_v1_scales(v1_scales)
    return _OVERRIDE.block(v1_scales)
