"""The calls that every GPU target is held to, by the GPU check and by the tests."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from scaledmm.gpu_check.calls import E5M2, Call, draw
from scaledmm.gpu_check.matmuls import Matmuls

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
E4M3FNUZ, E5M2FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


@functools.cache
def every_recipe(special: bool = True) -> Matmuls:
    """Few and many rows, ragged and even sizes, every scale layout, and B both constant and passed in."""
    values = "special" if special else "normal"
    calls = [
        (draw("tensorwise", 3, 40, 72, a=E5M2, result=torch.float8_e4m3fn), ""),
        (draw("rowwise", 70, 64, 256, bias=BF16, result=F32, values=values), "b"),
        (draw("rowwise", 16, 32, 128, a=E4M3FNUZ, b=E5M2FNUZ, result=F16, values=values), "b"),
        (draw("1x128_1x128", 5, 32, 256, bias=F32, result=F32), ""),
        (draw("1x128_128x128", 66, 130, 1100, result=F32), "b"),
        (draw("128x128_1x128", 130, 16, 200), ""),
        (draw("mxfp8", 1, 48, 160, swizzle=2, result=F32, values=values), "b"),
        (draw("mxfp4", 128, 64, 256, swizzle=3, bias=F16, result=F32), ""),
        (draw("nvfp4", 80, 20, 48, swizzle=0), "b"),
        (draw("nvfp4_two_level", 5, 130, 512, bias=BF16, result=F32, values=values), "b"),
    ]
    return _module(calls)


@functools.cache
def dynamic_rows() -> Matmuls:
    """To be exported with a dynamic M."""
    return _module(
        [
            (replace(draw("rowwise", 4, 24, 128, bias=F32, result=F32), fast_accum=True), ""),
            (draw("mxfp4", 4, 40, 192, result=F32, values="special"), "b"),
        ]
    )


def one_recipe(index: int) -> Matmuls:
    every = every_recipe()
    return Matmuls([every.calls[index]], every.layers[index].constant)


def long_sums(lengths: Sequence[int]) -> Matmuls:
    """FP8 sums that reach a float32 result unrounded, so that all their error is the accumulator's."""
    calls = [draw("rowwise", 128, 64, k, result=F32) for k in lengths]
    return Matmuls([replace(call, fast_accum=fast) for call in calls for fast in (False, True)], constant="")


def _module(calls: Sequence[tuple[Call, str]]) -> Matmuls:
    return Matmuls([call for call, _ in calls], [constant for _, constant in calls])
