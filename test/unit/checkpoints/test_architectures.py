"""Each architecture's assembled module, in eager, against its tool and against transformers."""

import dataclasses
import functools
import itertools
import json
import math
import statistics
import sys
from unittest import mock

import pytest
import torch
import transformers
from support.architectures import BY_NAME, saved_model, tokens, tool_s_logits
from support.checkpoints import edited, error, in_eager, token_by_token

import scaledmm
from scaledmm.checkpoints import Choices, compiling
from scaledmm.checkpoints.models import eager, trial
from scaledmm.checkpoints.models.architectures import ARCHITECTURES
from scaledmm.checkpoints.models.assembly import assemble
from scaledmm.core.fields import Fields
from scaledmm.quantisation.conversions import CONVERSIONS

KEYS = "model.layers.{}.self_attn.kv_cache.keys"


@pytest.mark.parametrize("name", BY_NAME)
def test_each_fixture_gives_its_tool_s_logits(name):
    (ids, wanted), ours = tool_s_logits(BY_NAME[name]), in_eager(BY_NAME[name])
    assert error(ours.logits(ids.numpy()), wanted) < 1e-3
    assert error(token_by_token(ours, ids), wanted) < 1e-3


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_record_gives_transformers_logits_at_other_sizes(kind, tmp_path):
    model, ours, ids = saved_model(kind, tmp_path), in_eager(tmp_path), tokens(2, 24)
    assert error(ours.logits(ids[0].numpy()), model(ids[:1]).logits[0]) < 2e-5
    ours.forget()
    for end in range(18, 25):  # past LongRoPE's switch
        texts = [ids[0, :end], ids[1, : end - 11]]
        wanted = torch.cat([model(text[None]).logits[:, -1] for text in texts])
        assert error(ours.next_logits([text.numpy() for text in texts]), wanted) < 2e-5


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "gemma4_text"])  # experts one by one, transposed, stacked
def test_quantize_rounds_each_expert_and_linear_but_no_router(kind, tmp_path):
    model, ids = saved_model(kind, tmp_path), tokens(1, 12)
    for name, tensor in model.named_parameters():
        if name.endswith(("proj.weight", "proj", "projection.weight", "input_gate.weight")) and "router" not in name:
            weight = tensor.mT if kind == "gpt_oss" and tensor.ndim == 3 else tensor
            steps = weight.abs().amax(-1, keepdim=True) / 448
            weight.copy_((weight / steps).to(torch.float8_e4m3fn).float() * steps)
    with mock.patch.dict(CONVERSIONS, fp8=dataclasses.replace(CONVERSIONS["fp8"], rule=None)):
        assert error(in_eager(tmp_path, "fp8").logits(ids[0].numpy()), model(ids).logits[0]) < 2e-5


@pytest.mark.parametrize(("kind", "recipe"), list(zip(ARCHITECTURES, itertools.cycle(CONVERSIONS))))
def test_quantize_works_on_each(kind, recipe, tmp_path):
    model, ids = saved_model(kind, tmp_path), tokens(1, 6)
    assert 1e-3 < error(in_eager(tmp_path, recipe).logits(ids[0].numpy()), model(ids).logits[0]) < 0.9


def test_an_fp8_cache_takes_a_byte_an_element_and_a_window_bounds_its_slots(tmp_path):
    assert assemble(BY_NAME["modelopt-llama-fp8_kv"], None, None).tensors[KEYS.format(0)].dtype == torch.float8_e4m3fn
    saved_model("gemma3_text", tmp_path, max_position_embeddings=9000)
    tensors = assemble(tmp_path, None, None, rows=3).tensors
    assert [tensors[KEYS.format(layer)].shape[:2] for layer in (0, 1)] == [(3, 7 + 511), (3, 9000)]


def test_the_default_cache_keeps_within_4_gib(tmp_path):
    saved_model("llama", tmp_path, head_dim=2048, max_position_embeddings=100_000)  # 64 KiB a token
    found = [
        assemble(tmp_path, None, None, *given).settings for given in [(), (None, 4), (20_000,), (100,), (90_000, 2)]
    ]
    assert [(each.context, each.rows) for each in found] == [(65536, 1), (16384, 4), (20_000, 3), (100, 8), (90_000, 2)]
    with pytest.raises(scaledmm.InputError, match="past the model's own 100000"):
        assemble(tmp_path, None, None, 100_001)


def test_yarn_stretches_the_model_s_own_context(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
    model, ids = saved_model("qwen2", tmp_path, max_position_embeddings=8, rope_parameters=yarn), tokens(1, 32)
    assert error(in_eager(tmp_path).logits(ids[0].numpy()), model(ids).logits[0]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "context", "sizes"),
    [("deepseek_v3", 40, [40, 32] * 2), ("deepseek_v32", 40, [16, 40] * 2), ("deepseek_v32", 6, [16, 40, 32] * 2)],
)
def test_deepseek_caches_its_latent_and_no_head(kind, context, sizes, tmp_path):
    """The latent has 32 values, and the rotated key 8. Attention is dense if its 6 choices cover the context."""
    model, ids = saved_model(kind, tmp_path), tokens(1, 6)
    tensors = assemble(tmp_path, None, None, context, 1).tensors
    assert sorted(math.prod(x.shape) // context for name, x in tensors.items() if "cache." in name) == sorted(sizes)
    assert error(in_eager(tmp_path, context=context).logits(ids[0].numpy()), model(ids).logits[0]) < 2e-5


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text", "llama4_text"])
@pytest.mark.always("deepseek_v32")
def test_an_fp8_cache_serves_sparse_attention_and_chunks(kind, tmp_path):
    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    model, ids = saved_model(kind, tmp_path), tokens(1, 16)
    layers = {
        name: module for name, module in model.named_modules() if name.endswith("self_attn") and "vision" not in name
    }
    scales = {f"{name}.{key}": torch.tensor(x) for name in layers for key, x in (("k_scale", 0.03), ("v_scale", 0.05))}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | scales)
    section = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    if kind == "deepseek_v32":  # the keys' scale serves the whole latent
        owner, name = transformers.models.deepseek_v32.modeling_deepseek_v32.DeepseekV32Attention, "expand_kv"
        original, factors = owner.expand_kv, (None, 0.03, 0.03)
    else:
        owner, name = sys.modules[type(model).__module__], "eager_attention_forward"
        original, factors = owner.eager_attention_forward, (None, None, 0.03, 0.05, None)

    def with_rounding(*given, **options):
        return original(*(rounded(x, by) if by else x for x, by in zip(given, factors, strict=True)), **options)

    with mock.patch.object(owner, name, with_rounding):
        wanted = model(ids).logits[0]
    assert error(in_eager(tmp_path).logits(ids[0].numpy()), wanted) < 1e-4 < error(model(ids).logits[0], wanted)


@pytest.mark.filterwarnings("error:the context is")
def test_a_compile_first_says_that_it_shortens_the_context(tmp_path):
    saved_model("llama", tmp_path, num_hidden_layers=1, max_position_embeddings=200_000)
    with pytest.raises(UserWarning, match=r"131,072 tokens.* allows 200,000"):
        scaledmm.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v4", "minimax_m3_vl_text", "nemotron_h"])
@pytest.mark.exhaustive
def test_calibration_reaches_the_layers_that_replace_transformers(kind, tmp_path):
    model, ids = saved_model(kind, tmp_path), tokens(8, 24)
    errors = []
    for calibration in (None, ids.tolist()):
        assembly = compiling.assembled(tmp_path, Choices.of("mxfp4a16", context=24, calibration=calibration))
        errors.append(error(eager.scheduler(assembly).logits(ids[0].numpy()), model(ids[:1]).logits[0]))
    assert errors[1] < errors[0]


@pytest.mark.parametrize("given", [{"rows": 0}, {"rows": True}, {"context": "4k"}, {"context": 1.5}])
def test_bad_sizes_of_the_cache(given):
    with pytest.raises(scaledmm.InputError, match="must be an integer from"):
        scaledmm.from_pretrained(BY_NAME["modelopt-llama-fp8_kv"], **given)


@pytest.mark.parametrize(
    ("name", "extra", "skipped"),
    [
        ("transformers-deepseek_v3-fp8_finegrained", "model.layers.2.eh_proj.weight", True),
        ("transformers-deepseek_v3-fp8_finegrained", "model.layers.3.eh_proj.weight", False),
        ("transformers-qwen3_5-fp8_finegrained", "mtp.fc.weight", True),
        ("modelopt-llama-fp8_kv", "vision_tower.weight", False),
    ],
)
def test_only_known_extras_are_skipped(name, extra, skipped, tmp_path):
    edited(BY_NAME[name], tmp_path, tensors=lambda found: found.update({extra: torch.ones(2)}))
    if skipped:
        assert assemble(tmp_path, None, None).settings.skipped["extra prediction layers"] == 1
    else:
        with pytest.raises(scaledmm.InputError, match=f"unused tensors.*{extra}"):
            assemble(tmp_path, None, None)


def test_an_unknown_keyword_of_attention_is_refused(tmp_path):
    saved_model("llama", tmp_path)
    forward = transformers.models.llama.modeling_llama.LlamaAttention.forward
    biased = functools.partialmethod(forward, position_bias=torch.ones(1))
    with (
        mock.patch.object(transformers.models.llama.modeling_llama.LlamaAttention, "forward", biased),
        pytest.raises(scaledmm.UnsupportedProgramError, match="takes the keyword position_bias"),
    ):
        assemble(tmp_path, None, None)


def published(kind, **settings):
    """The config of a model of full size."""
    return Fields(json.loads(transformers.AutoConfig.for_model(kind, **settings).to_json_string()), "")


@pytest.mark.parametrize("kind", ["granite", "olmoe"])
def test_an_architecture_with_no_record_can_pass_its_trial(kind, tmp_path):
    trial.refuse_unsupported(published(kind))
    extras = {"logits_scaling": 3.0} if kind == "granite" else {"num_experts": 4, "num_experts_per_tok": 2}
    model, ids = saved_model(kind, tmp_path, **extras), tokens(1, 9)
    assert error(in_eager(tmp_path).logits(ids[0].numpy()), model(ids).logits[0]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("phimoe", {"sliding_window": 4096}, "its logits differ from transformers'"),  # only its mask has the window
        ("bloom", {}, "trial on a small copy failed"),
    ],
)
def test_a_failed_trial_gives_its_reason(kind, settings, reason):
    with pytest.raises(scaledmm.UnsupportedProgramError, match=reason):
        trial.refuse_unsupported(published(kind, **settings))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma3_text", "qwen3_5_text"])  # each keeps some tensors in float32
def test_bfloat16_stays_close_to_transformers(kind, tmp_path):
    saved_model(kind, tmp_path, torch.bfloat16, num_experts_per_tok=8)  # DeepSeek's experts then depend only on groups
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens(1, 12)
    pairs = zip(in_eager(tmp_path, dtype=None).logits(ids[0].numpy()), model(ids).logits[0], strict=True)
    assert statistics.median(error(*pair) for pair in pairs) < 0.03


def test_gemma_4_within_its_wrapper_and_with_shared_keys(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text, ids = saved_model("gemma4_text", tmp_path / "text", **layers, num_kv_shared_layers=2), tokens(1, 12)
    model = transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text.config)).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    spare = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(32, 96)}  # transformers ignores it
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | spare)
    assert error(token_by_token(in_eager(tmp_path), ids[0]), model(ids).logits[0].detach()) < 2e-5
