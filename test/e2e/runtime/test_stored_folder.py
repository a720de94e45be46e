"""A folder of format version 1, which every later release must open and run. Never compile it again.

It holds an MXFP4 and a row-wise FP8 matmul with dynamic rows, for cpu:x86-64-v3. Beside it are inputs, and the
reference's exact results with their bounds.
"""

from pathlib import Path

import pytest
import safetensors.torch

import scaledmm
from scaledmm.targets import cpu

STORED = Path(__file__).parents[2] / "fixtures" / "format_1"


@pytest.mark.skipif("avx2" not in cpu.host_features(), reason="needs an x86-64 CPU with AVX2")
def test_a_folder_of_format_1_opens_and_runs():
    inputs, expected = (safetensors.torch.load_file(STORED / f"{name}.safetensors") for name in ("inputs", "expected"))
    model = scaledmm.load(STORED / "model", check_weights=True)
    results = model(*(inputs[spec.name] for spec in model._signature.inputs))
    assert len(results) == 2
    for index, result in enumerate(results):
        assert ((result.double() - expected[f"output_{index}"]).abs() <= expected[f"output_{index}.bound"]).all()
