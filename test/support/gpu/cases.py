"""The calls that every GPU target is held to, in as few modules as can be, and a compile that keeps the assembly."""

import functools
from dataclasses import replace

import torch

from scaledmm import api, targets
from scaledmm.options import Options
from support.calls import E5M2, Matmuls, assert_within_bound, draw

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
E4M3FNUZ, E5M2FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


@functools.cache
def every_recipe():
    """Few and many rows, ragged and even sizes, every scale layout, and B both constant and passed in."""
    calls = {
        "tensorwise": (draw("tensorwise", 3, 40, 72, a=E5M2, result=torch.float8_e4m3fn), ""),
        "rowwise": (draw("rowwise", 70, 64, 256, bias=BF16, result=F32, values="special"), "b"),
        "fnuz": (draw("rowwise", 16, 32, 128, a=E4M3FNUZ, b=E5M2FNUZ, result=F16, values="special"), "b"),
        "1x128_1x128": (draw("1x128_1x128", 5, 32, 256, bias=F32, result=F32), ""),
        "1x128_128x128": (draw("1x128_128x128", 66, 130, 1100, result=F32), "b"),
        "128x128_1x128": (draw("128x128_1x128", 130, 16, 200), ""),
        "mxfp8": (draw("mxfp8", 1, 48, 160, swizzle=2, result=F32, values="special"), "b"),
        "mxfp4": (draw("mxfp4", 128, 64, 256, swizzle=3, bias=F16, result=F32), ""),
        "nvfp4": (draw("nvfp4", 80, 20, 48, swizzle=0), "b"),
        "nvfp4_two_level": (draw("nvfp4_two_level", 5, 130, 256, bias=BF16, result=F32, values="special"), "b"),
    }
    return _named(calls)


@functools.cache
def dynamic_rows():
    """To be exported with a dynamic M."""
    return _named(
        {
            "rowwise": (replace(draw("rowwise", 4, 24, 128, bias=F32, result=F32), fast_accum=True), ""),
            "mxfp4": (draw("mxfp4", 4, 40, 192, result=F32, values="special"), "b"),
        }
    )


def _named(calls):
    module = Matmuls([call for call, _ in calls.values()], [constant for _, constant in calls.values()])
    module.names = list(calls)
    return module


@functools.cache
def exported(module, dynamic_m=False):
    return module.export(dynamic_m)


def compile_to(folder, program, target, kernels="tuned"):
    """Saves the model as `folder`/model, with the dumps beside it in `folder`/dump."""
    target = targets.resolve(target) if isinstance(target, str) else target
    model = api.compile_trace(program, Options(target, kernels, dump_dir=folder / "dump"), threads=1)
    model.save(folder / "model")
    return model


def assert_all_within_bound(results, calls):
    for got, call in zip(results, calls, strict=True):
        assert_within_bound(got, call)
