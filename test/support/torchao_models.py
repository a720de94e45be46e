"""Small bfloat16 MLPs that torchao really quantises, on a machine without a GPU.

Only the FP8 ones run in plain eager mode; the others need `scaledmm.emulate()`.
"""

import functools

import torch
from torch import nn
from torchao.float8.inference import Float8MMConfig
from torchao.prototype import mx_formats
from torchao.quantization import Float8Tensor, PerRow, PerTensor, quantize_
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs


def _to_fp8(model, example, granularity):
    # torchao's own config for these tensors insists on a GPU.
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        quantised = Float8Tensor.from_hp(
            linear.weight.detach(),
            granularity=granularity,
            mm_config=Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity),
        )
        linear.weight = nn.Parameter(quantised, requires_grad=False)


def _to_mx(model, example, dtype):
    quantize_(model, mx_formats.MXDynamicActivationMXWeightConfig(activation_dtype=dtype, weight_dtype=dtype))


def _to_nvfp4(model, example):
    # The activations' global scale is calibrated, because the dynamic one insists on a GPU.
    config = functools.partial(mx_formats.NVFP4DynamicActivationNVFP4WeightConfig, use_triton_kernel=False)
    quantize_(model, config(step="prepare"))
    model(*example)
    quantize_(model, config(step="convert"))


RECIPES = {
    "fp8_per_tensor": functools.partial(_to_fp8, granularity=PerTensor()),
    "fp8_per_row": functools.partial(_to_fp8, granularity=PerRow()),
    "mxfp8": functools.partial(_to_mx, dtype=torch.float8_e4m3fn),
    "mxfp4": functools.partial(_to_mx, dtype=torch.float4_e2m1fn_x2),
    "nvfp4": _to_nvfp4,
}


def activations(rows, width=256, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).bfloat16()


def quantise(model, recipe, *example):
    """Quantises every linear of `model` in place, by one of RECIPES. `example` are inputs to calibrate on."""
    with torch.no_grad():
        RECIPES[recipe](model, example)
    return model.eval().requires_grad_(False)


def float_mlp(width=256):
    """Two linears, the first with a bias, and always the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width, bias=False)
    return nn.Sequential(*layers).bfloat16().eval().requires_grad_(False)


def quantised_mlp(recipe, width=256):
    return quantise(float_mlp(width), recipe, activations(256, width, seed=1))


def exported_mlp(recipe, rows=32, width=256, dynamic=False):
    """With MX or NVFP4, torchao holds a dynamic batch to the side of 128 that `rows` is on."""
    shapes = ({0: torch.export.Dim.DYNAMIC},) if dynamic else None
    return torch.export.export(quantised_mlp(recipe, width), (activations(rows, width),), dynamic_shapes=shapes)
