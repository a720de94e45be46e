"""The checkpoints that the quantising tools wrote, compiled, against those tools' logits."""

import pytest
import torch
from support.checkpoints import FIXTURES, NAMES, error, expected

import scaledmm


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.always("fp8_block", "modelopt-llama-mixed", "quark-llama-mxfp4")
def test_each_gives_its_tool_s_logits(name):
    tool = expected(name)
    logits = scaledmm.from_pretrained(FIXTURES / name, dtype=torch.float32, threads=1)(tool["input_ids"])
    assert logits.shape == tool["logits"].shape
    assert error(logits, tool["logits"]) < 1e-3
