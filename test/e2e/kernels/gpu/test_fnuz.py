"""E4M3 on MI300X's FP8 unit, which has only the fnuz types."""

import numpy as np
import torch
import torch.nn.functional as F
from support.calls import E4M3
from support.gpu import simulation
from support.gpu.builds import build

from scaledmm.importer.custom_ops.quantisers import quantise

TARGET, K = "rocm:gfx942", 128
# Each row has one code, so each result is one product, and exact.
CODES = torch.arange(256, dtype=torch.uint8)[:, None].mul(torch.arange(K) == 5).view(E4M3)


class EveryPair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Buffer(CODES), torch.nn.Buffer(torch.tensor([0.5]))

    def forward(self, codes, x):
        sides = quantise(x, "modelopt.fp8_static", self.scale)
        pairs = [((codes, self.scale), self.weight), ((codes, self.scale), codes), (sides, self.weight)]
        whole = F.ScalingType.TensorWise
        return [F.scaled_mm(a, b.t(), s, whole, self.scale, whole, output_dtype=torch.float32) for (a, s), b in pairs]


def test_every_code_times_every_code(tmp_path):
    """B is a constant or is passed in, and A is passed in or is quantised."""
    values = CODES.float()
    inputs = CODES.clone(), values * 0.5
    made = build(tmp_path, torch.export.export(EveryPair(), inputs), TARGET)
    unit = "mfma fp8 by Triton"
    assert made.labels() == [unit, f"{unit} (B is recoded in a pass of its own)", unit]
    assert set(made.matrix_instructions()) == {"mfma fp8"}
    wanted = (values[:, 5, None] * values[:, 5] * 0.25).numpy()
    assert np.isnan(wanted).sum() == 4 * 256 - 4 and not wanted[0x80, :0x7F].any()
    for got in simulation.run(made.folder, [inputs], TARGET).results[0]:
        np.testing.assert_array_equal(got, wanted)
