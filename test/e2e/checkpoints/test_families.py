"""Each family, compiled."""

import pytest
import torch
from support.architectures import BY_NAME, SETTINGS, saved_model, tokens, tool_s_logits
from support.checkpoints import error, token_by_token

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options
from scaledmm.runtime.artifact import folder


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.always("openai-gpt_oss-mxfp4")
def test_each_fixture_gives_its_tool_s_logits(name):
    (ids, wanted), llm = tool_s_logits(BY_NAME[name]), scaledmm.from_pretrained(BY_NAME[name], dtype="float32")
    assert error(llm(ids[None])[0], wanted) < 1e-3
    assert error(token_by_token(llm._decoder, ids), wanted) < 1e-3


@pytest.mark.parametrize("kind", SETTINGS)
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


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.exhaustive
def test_each_compiles_for_a_gpu(kind, target, tmp_path):
    saved_model(kind, tmp_path, torch.bfloat16)
    checkpoints.compile_to(tmp_path, tmp_path / "compiled", Options(targets.resolve(target)))
    assert "cached_attention" in {call["op"] for call in folder.read(tmp_path / "compiled").manifest.calls}
