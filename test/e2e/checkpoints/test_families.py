"""Each family, compiled."""

import statistics

import pytest
import torch
from support.architectures import BY_NAME, SETTINGS, saved_model, tokens, tool_s_logits
from support.checkpoints import error, in_eager, token_by_token
from support.publishers import published

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options
from scaledmm.runtime.artifact import folder

# These add little to what is compiled here, or are compiled in their publishers' layouts.
_LEFT_OUT = {"deepseek_v32", "deepseek_v4", "glm_moe_dsa", "llama4_text", "mimo_v2_flash", "minimax_m3_vl_text"}
_LEFT_OUT |= {"nemotron_h", "qwen3_next", "qwen3_vl_moe_text", "qwen3_vl_text", "step3p5"}
COMPILED = [kind for kind in SETTINGS if kind not in _LEFT_OUT]


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.always("openai-gpt_oss-mxfp4")
def test_each_fixture_gives_its_tool_s_logits(name):
    (ids, wanted), llm = tool_s_logits(BY_NAME[name]), scaledmm.from_pretrained(BY_NAME[name], dtype="float32")
    assert error(llm(ids[None])[0], wanted) < 1e-3
    assert error(token_by_token(llm._decoder, ids), wanted) < 1e-3


@pytest.mark.parametrize("kind", COMPILED)
@pytest.mark.always("phi3")
def test_each_row_of_a_batch_gives_what_transformers_gives_it_alone(kind, tmp_path):
    model, ids = saved_model(kind, tmp_path), tokens(3, 30)
    lengths = torch.tensor([[30], [1], [23]])  # none passes LongRoPE's switch
    llm = scaledmm.from_pretrained(tmp_path, context=40, rows=3)
    got = llm.generate(ids, 6, attention_mask=torch.arange(30) >= 30 - lengths)
    for row, length in zip(got, lengths, strict=True):
        text = row[30 - length :]
        assert torch.equal(model(text[None]).logits[0, length - 1 : -1].argmax(1), text[length:])
    assert error(llm(ids), model(ids).logits) < 2e-5


@pytest.mark.parametrize("name", ["DeepSeek-V4", "MiniMax-M3-NVFP4"])
@pytest.mark.exhaustive
def test_a_publisher_s_layout_gives_eager_s_logits(name, tmp_path):
    """An activation on a rounding boundary may fall either way, and changes the rest of its text."""
    (checkpoint, _), ids = published(name, tmp_path), tokens(3, 16)
    llm, eager = scaledmm.from_pretrained(checkpoint, context=20, rows=3), in_eager(checkpoint, context=20)
    wanted = [torch.from_numpy(eager.logits(row.numpy())) for row in ids]
    assert statistics.median(map(error, llm(ids), wanted)) < 1e-4
    assert statistics.median(map(error, (token_by_token(llm._decoder, row) for row in ids), wanted)) < 1e-4


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.parametrize("kind", COMPILED)
@pytest.mark.exhaustive
def test_each_compiles_for_a_gpu(kind, target, tmp_path):
    saved_model(kind, tmp_path, torch.bfloat16)
    checkpoints.compile_to(tmp_path, tmp_path / "compiled", Options(targets.resolve(target)))
    assert "cached_attention" in {call["op"] for call in folder.read(tmp_path / "compiled").manifest.calls}
