"""The grouped CPU kernel stays within its buffers, whatever the offsets, and never reads an expert without rows."""

import ctypes
import mmap
import signal

import torch
from support.experts import Experts
from support.memory import exit_status, sanitised

import scaledmm


class GivenWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Experts("fp8_tensor", 3, 64, mmap.PAGESIZE // 64, "compressed-tensors.fp8_tensor", bias=True)

    def forward(self, x, weight, ends):
        x, _, *rest = self.layer.arguments(x, ends)
        return torch.ops.scaledmm.experts(x, weight, *rest)


def test_no_access_is_out_of_bounds_or_to_an_idle_expert():
    module = GivenWeights()
    weight = torch.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype=torch.float8_e4m3fn).view(3, 64, -1)

    def call(rows, *ends):
        return torch.ones(rows, weight.shape[2]), weight, torch.tensor(ends, dtype=torch.int32)

    with sanitised():
        shapes = {0: torch.export.Dim("rows")}, None, None
        model = scaledmm.compile(module, call(9, 1, 2, 3), dynamic_shapes=shapes, threads=1)
    middle = ctypes.c_void_p(weight[1].data_ptr())
    assert ctypes.CDLL(None).mprotect(middle, mmap.PAGESIZE, 0) == 0
    idle = [call(1, 0, 0, 1), call(6, 3, 3, 6), call(600, 301, 301, 302), call(5, 3, -9, 2**31 - 1), call(4, 0, 0, 0)]
    assert exit_status(model, idle) == 0
    assert exit_status(model, [call(6, 2, 3, 6)]) == -signal.SIGSEGV
