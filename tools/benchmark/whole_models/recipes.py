"""The ways in which models are quantised: by `scaledmm.quantize`, in float32, or by torchao, which needs bfloat16."""

import copy

import torch
from torchao import quantization as q
from torchao.prototype import mx_formats as mx

import scaledmm
from scaledmm.quantisation.conversions import CONVERSIONS

FP4 = torch.float4_e2m1fn_x2
_TORCHAO = {
    "torchao:fp8": lambda: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
    "torchao:mxfp8": mx.MXDynamicActivationMXWeightConfig,
    "torchao:mxfp4": lambda: mx.MXDynamicActivationMXWeightConfig(activation_dtype=FP4, weight_dtype=FP4),
    "torchao:nvfp4": lambda: mx.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False),
    "torchao:fp8-weights": q.Float8WeightOnlyConfig,
}
RECIPES = (*CONVERSIONS, *(f"{name}:calibrated" for name in CONVERSIONS), *_TORCHAO)


def in_bfloat16(inputs):
    return tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)


def inputs_for(recipe, inputs):
    return in_bfloat16(inputs) if recipe in _TORCHAO else inputs


def quantised(workload, recipe):
    if recipe not in _TORCHAO:
        name, _, calibrated = recipe.partition(":")
        return scaledmm.quantize(workload.model, name, calibration=workload.calibration if calibrated else None)
    module = copy.deepcopy(workload.model).bfloat16()
    with scaledmm.emulate():
        q.quantize_(module, _TORCHAO[recipe]())
    return module
