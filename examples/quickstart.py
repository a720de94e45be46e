"""Quantises a small MLP to MXFP4 with torchao, then compiles, runs and verifies it. Needs no download or GPU."""

import scaledmm
import torch
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig as MX
from torchao.quantization import quantize_

torch.manual_seed(0)
mlp = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)).bfloat16()
quantize_(mlp, MX(activation_dtype=torch.float4_e2m1fn_x2, weight_dtype=torch.float4_e2m1fn_x2))
x = torch.randn(8, 256, dtype=torch.bfloat16)
program = torch.export.export(mlp, (x,))

model = scaledmm.compile(program)
print(model(x).shape)
print(scaledmm.verify(program, (x,)))
