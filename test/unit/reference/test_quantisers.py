"""The rules of the checkpoint tools on blocks worked out by hand. torchao's are held to torchao elsewhere."""

import pytest
import torch

from scaledmm.importer.custom_ops.quantisers import quantise

# The rule, its calibration, the start of a row of zeros, the first scale, and the first two elements' values.
CASES = [
    ("compressed-tensors.fp8_static", 0.5, [1000.0, -1.3], 0.5, [448, -2.5]),
    ("modelopt.fp8_static", 2.0, [-1e6, 34.0], 2, [-448, 16]),
    ("compressed-tensors.fp8_row", None, [-896.0, 3.0], 2, [-448, 1.5]),
    ("compressed-tensors.fp8_row", None, [0.0, 0.0], 2**-23, [0, 0]),
    ("transformers.fp8_block", None, [0.0, 0.0], 1, [0, 0]),
    ("deepseek.fp8_block_ue8m0", None, [-896.0, 3.0], 2, [-448, 1.5]),
    ("deepseek.fp8_block_ue8m0", None, [897.0, 3.0], 4, [224, 0.75]),
    ("deepseek.fp8_block_ue8m0", None, [0.0, 0.0], 2**-22, [0, 0]),
    ("fbgemm.fp8_row", 1200.0, [-896.0, 3.0], 2, [-448, 1.5]),
    ("fbgemm.fp8_row", 224.0, [-896.0, 3.0], 0.5, [-448, 6]),
    ("compressed-tensors.mxfp4", None, [6.9, 2.5], 1, [6, 2]),
    ("compressed-tensors.mxfp4", None, [7.0, 2.5], 2, [4, 1]),
    ("compressed-tensors.mxfp8", None, [1.75, 1.0], 2**-7, [224, 128]),
    ("compressed-tensors.mxfp8", None, [0.0, 0.0], 2**-127, [0, 0]),
    ("compressed-tensors.nvfp4", 4.0, [3.0, -0.8], 2, [6, -1.5]),
    ("compressed-tensors.nvfp4", 1.0, [0.005, 0.0], 0.125, [0, 0]),
    ("modelopt.nvfp4", 0.25, [3.0, -0.8], 2, [6, -1.5]),
    ("modelopt.nvfp4", 1.0, [0.004, 0.001], 2**-9, [2, 0.5]),
    ("modelopt.nvfp4", 1.0, [0.0, 0.0], 1, [0, 0]),
]
FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@pytest.mark.parametrize(("rule", "calibration", "start", "scale", "values"), CASES)
def test_a_block_by_hand(rule, calibration, start, scale, values):
    x = torch.tensor([start + [0.0] * 254])
    elements, scales = quantise(x, rule, calibration and torch.tensor([calibration]))
    byte = elements.view(torch.uint8)[0, 0].item()
    is_fp4 = elements.dtype == torch.float4_e2m1fn_x2
    assert ([FP4[byte & 15], FP4[byte >> 4]] if is_fp4 else elements[0, :2].float().tolist()) == values
    assert scales[0, 0].float().item() == scale
