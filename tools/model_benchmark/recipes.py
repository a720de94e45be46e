"""The torchao configs that models are quantised with."""

import copy

import torch
from torchao import quantization as q
from torchao.prototype import mx_formats as mx

import scaledmm

FP4 = torch.float4_e2m1fn_x2
RECIPES = {
    "fp8": lambda: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    "mxfp8": mx.MXDynamicActivationMXWeightConfig,
    "mxfp4": lambda: mx.MXDynamicActivationMXWeightConfig(activation_dtype=FP4, weight_dtype=FP4),
    "nvfp4": lambda: mx.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False),
    "fp8-weights": q.Float8WeightOnlyConfig,
}


def in_bfloat16(inputs):
    return tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)


def quantised(workload, recipe):
    module = copy.deepcopy(workload.model).bfloat16()
    with scaledmm.emulate():
        q.quantize_(module, RECIPES[recipe]())
    return module
