"""Each architecture, compiled, against transformers running the same checkpoint."""

import re

import iree.compiler
import pytest
import torch
import transformers
from support.architectures import tokens
from support.checkpoints import eager_logits, error, random_model

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 5e5, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 150}
OLDER_CPU = "cpu:x86-64-v3" if "avx2" in targets.resolve("cpu").features else "cpu"
WINDOW_IN_ONE_LAYER = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}


def compiled(folder, kernels="tuned", target="cpu", **choices):
    checkpoints.compile_to(folder, folder / "compiled", Options(targets.resolve(target), kernels), **choices)
    return scaledmm.load(folder / "compiled", threads=2)


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3, "head_dim": 64, "mlp_bias": True}, {}),
        ("qwen2", WINDOW_IN_ONE_LAYER | {"hidden_size": 120, "num_key_value_heads": 1}, {}),
        ("qwen3", {"head_dim": 128, "num_key_value_heads": 6, "rope_parameters": YARN}, {}),
        ("mistral", {"sliding_window": 5, "head_dim": 80}, {"target": OLDER_CPU}),
        ("mistral", {"sliding_window": 37}, {"kernels": "portable"}),
    ],
)
@pytest.mark.always("qwen2", "settings4")
def test_logits_and_greedy_tokens(kind, settings, options, tmp_path):
    model = random_model(kind, **settings)
    model.save_pretrained(tmp_path)
    llm = compiled(tmp_path, **options)
    for ids in (tokens(1, 531), tokens(2, 1), tokens(2, 67)):  # the first takes two calls
        assert error(llm(ids), model(ids).logits) < 2e-5
    prompt = tokens(2, 60)
    assert torch.equal(llm.generate(prompt, max_new_tokens=24), model.generate(prompt, max_new_tokens=24))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "head", "size"), [("llama", None, 2), ("gemma2", "int8", 1)])
def test_a_tied_embedding_is_stored_once(kind, head, size, tmp_path):
    """Its 4096 rows outweigh all else. Each is whole steps of int8, which the head's rounding keeps."""
    sizes = {"vocab_size": 4096, "num_hidden_layers": 1, "head_dim": 16, "intermediate_size": 32}
    model = random_model(kind, torch.bfloat16, tie_word_embeddings=True, **sizes)
    model.lm_head.weight.copy_(torch.randint(-127, 128, (4096, 96)).index_fill(1, torch.tensor(0), 127) / 512)
    model.save_pretrained(tmp_path)
    llm, ids = compiled(tmp_path, dtype="float32", head=head, context=16), tokens(1, 9) * 41
    assert 1 < (tmp_path / "compiled" / "weights.safetensors").stat().st_size / (4096 * 96 * size) < 1.4
    assert error(llm(ids), type(model).from_pretrained(tmp_path, dtype=torch.float32)(ids).logits) < 2e-5


@pytest.mark.exhaustive
def test_a_deep_model_s_next_token_replays_its_command_buffers(tmp_path):
    model, prompt, target = random_model("llama", num_hidden_layers=5), tokens(1, 20), targets.resolve("cpu")
    model.save_pretrained(tmp_path)
    checkpoints.compile_to(tmp_path, tmp_path / "compiled", Options(target, dump_dir=tmp_path / "dumps"))
    flags = [*target.iree_flags, "--iree-input-type=torch", "--compile-to=hal"]
    hal = iree.compiler.compile_file(str(tmp_path / "dumps" / "6-iree.mlir"), extra_args=flags).decode()
    recording = re.findall(
        r"util.func public @(\w+)\$async(?:(?!util.func).)*hal.command_buffer.create", hal, re.DOTALL
    )
    assert "@decode$async" in hal and recording == ["main"]
    llm = scaledmm.load(tmp_path / "compiled")
    llm(prompt[:, :-1])
    del llm._decoder.executable._contexts._functions["main"]  # so that only its form for one token can answer
    logits = llm._decoder.next_logits([prompt[0].numpy()])
    assert error(logits, model(prompt).logits[0, -1:]) < 2e-5


def test_on_a_device_with_memory_of_its_own(vulkan, tmp_path):
    model, ids = random_model("llama", num_hidden_layers=1), tokens(1, 9)
    model.save_pretrained(tmp_path)
    llm = compiled(tmp_path, target="vulkan")
    assert error(llm(ids), model(ids).logits) < 2e-5
    assert torch.equal(llm.generate(ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.always("dtype0")
def test_a_16_bit_checkpoint_is_as_close_to_float32_as_transformers_is(dtype, tmp_path):
    model, ids = random_model("llama", dtype, head_dim=32), tokens(1, 90)
    model.save_pretrained(tmp_path)
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(ids).logits
    assert error(compiled(tmp_path)(ids), exact) < 1.2 * error(model(ids).logits, exact)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "mxfp4a16"])
@pytest.mark.always("mxfp4a16")
def test_quantize_gives_eager_s_logits(recipe, tmp_path):
    random_model("qwen2", hidden_size=120, num_hidden_layers=1).save_pretrained(tmp_path)
    ids = tokens(9, 3)
    got, wanted = compiled(tmp_path, quantize=recipe, dtype=torch.float32)(ids), eager_logits(tmp_path, ids, recipe)
    # An activation on a rounding boundary may fall either way, and changes its whole row.
    assert sum(error(*pair) < 1e-5 for pair in zip(got, wanted, strict=True)) >= 8


def test_an_encoder_through_compile():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = dict(tokenizer(["A short one.", "And one that is longer, so that the first is padded."], padding=True))
    inputs = {key: torch.tensor(value) for key, value in inputs.items()}
    encoder = scaledmm.compile(model, (), inputs, threads=1)
    assert error(encoder(**inputs)["last_hidden_state"], model(**inputs).last_hidden_state) < 1e-5
    assert len(encoder._executable.folder.manifest.calls) >= 6 * 6
