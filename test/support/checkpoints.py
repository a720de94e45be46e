"""Checkpoints for tests: the ones that the quantising tools wrote, edited copies of them, and tiny random models."""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from scaledmm.checkpoints.models import eager
from scaledmm.checkpoints.models.architectures import WRAPPERS
from scaledmm.checkpoints.models.assembly import assemble

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"
NAMES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
TEMPLATE = "{% for m in messages %} {{bos_token}} w10 {{ m.content }}{% endfor %}{{ ' w11' * add_generation_prompt }}"
# A small tower for images, in the words of any family.
_TOWER = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "vision_output_dim"), 32)
_TOWER |= {"projector_input_dim": 32, "projector_output_dim": 32, "num_hidden_layers": 1, "depth": 1}
_TOWER |= {"num_attention_heads": 2, "num_heads": 2, "deepstack_visual_indexes": []}


def expected(name):
    return load_file(FIXTURES / name / "expected.safetensors")


def error(got, wanted):
    return ((torch.as_tensor(got).double() - wanted).norm() / wanted.double().norm()).item()


def edited(name, folder, config=None, tensors=None):
    """A copy of a fixture. `config` and `tensors` change their dict in place."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    if config:
        edit_json(folder / "config.json", config)
    if tensors:
        found = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        tensors(found)
        save_file(found, folder / "model.safetensors")
    return folder


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def eager_logits(folder, input_ids, quantize=None):
    """The float32 logits of the module that a compile would export."""
    model = in_eager(folder, quantize)
    return torch.stack([torch.from_numpy(model.logits(row.numpy())) for row in input_ids])


def in_eager(folder, quantize=None, dtype="float32", **capacity):
    return eager.scheduler(assemble(folder, quantize, dtype, **capacity))


def token_by_token(scheduler, ids):
    """The logits of one row of tokens, each from a decode step."""
    scheduler.forget()
    return torch.cat([torch.from_numpy(scheduler.next_logits([ids[:end].numpy()])) for end in range(1, len(ids) + 1)])


def random_model(kind, dtype=torch.float32, wrapper=None, **settings):
    """Its biases and norms are random too, and its attention is sharp enough for a wrong position to show."""
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 100, "max_position_embeddings": 600, "eos_token_id": None}
    torch.manual_seed(0)
    if wrapper:
        model_class = getattr(transformers, WRAPPERS[wrapper])
        config = model_class.config_class(text_config=sizes | settings, vision_config=dict(_TOWER))
    else:
        config = transformers.AutoConfig.for_model(kind, **sizes | settings)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class._from_config(config, dtype=dtype, attn_implementation="eager").eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(1.0 if "norm" in name or name.endswith(("scale", "scalar")) else 0.0, 0.12)
        else:  # DeepSeek-V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
    return model


def save_tokenizer(folder, size=100):
    """Token i is the word `wi`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    first = {"__type": "AddedToken", "content": "w1", "single_word": True}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": first, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
