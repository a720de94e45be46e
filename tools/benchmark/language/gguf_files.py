"""The same models for llama.cpp. Its embedding and its head are as wide as our head."""

import ctypes
import functools

import gguf
import torch
import transformers
from safetensors.torch import load_file

from language import models
from scaledmm.checkpoints.files.sources import weight_files

_TYPES = gguf.GGMLQuantizationType
_ARCHITECTURES = {"llama": "llama", "gpt_oss": "gpt-oss", "qwen3_moe": "qwen3moe"}


def quantised(folder, kind, head, work):
    """A file with the linears that the checkpoint quantises, or else all of them, in `kind`."""
    import llama_cpp  # its library cannot share a process with ik_llama.cpp's

    path = work / f"{folder.name}-{kind}-{head}.gguf"
    config = transformers.AutoConfig.from_pretrained(folder)
    if not path.exists() and config.model_type != "llama":
        _write(path, config, _with_experts(config, kind, head))
    elif not path.exists():
        wide = in_bfloat16(folder, work)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
        settings.output_tensor_type = settings.token_embedding_type = _TYPES[head]
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {wide}")
    return path


def in_bfloat16(folder, work):
    path, config = work / f"{folder.name}-bf16.gguf", transformers.AutoConfig.from_pretrained(folder)
    if not path.exists():
        _write(path, config, _converted(folder, config), folder if (folder / "tokenizer.json").exists() else None)
    return path


def name_of(tensor, config):
    return _names(config.num_hidden_layers).get_name(tensor, try_suffixes=(".weight",))


@functools.cache
def _names(layers):
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)


def _write(path, config, tensors, tokenizer=None):
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[config.model_type])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    if tokenizer:
        _add_smollm2_tokenizer(writer, tokenizer)
    else:
        writer.add_tokenizer_model("none")
    if config.model_type != "llama":
        experts, width = _experts(config)
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(width)
    if config.model_type == "gpt_oss":
        writer.add_sliding_window(config.sliding_window)
    for name, array, type in tensors:
        writer.add_tensor(name, array, raw_dtype=None if type == "F32" else _TYPES[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_smollm2_tokenizer(writer, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, kinds = range(len(tokenizer)), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    added = tokenizer.added_tokens_decoder
    writer.add_token_types([kinds.CONTROL if each in added else kinds.NORMAL for each in ids])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _converted(folder, config):
    for file in weight_files(folder):
        for name, tensor in load_file(file).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            stored = (tensor.float().numpy(), "F32") if tensor.ndim == 1 else (tensor.view(torch.uint8).numpy(), "BF16")
            yield name_of(name, config), *stored


def _experts(config):
    return config.num_local_experts, getattr(config, "moe_intermediate_size", config.intermediate_size)


def _with_experts(config, kind, head):
    """Random tensors of the checkpoint's shapes and widths. Only the routers differ from layer to layer."""
    (experts, width), hidden, oss = _experts(config), config.hidden_size, config.model_type == "gpt_oss"
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "output": (hidden, queries)}
    feed_forward = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    linears = {f"attn_{name}": (shape, "BF16" if oss else kind) for name, shape in attention.items()}
    linears |= {f"ffn_{name}_exps": ((experts, *shape), kind) for name, shape in feed_forward.items()}
    layer = {f"{name}.weight": _random(*how) for name, how in linears.items()}
    if oss:
        vectors = {"attn_norm": hidden, "post_attention_norm": hidden, "attn_sinks": config.num_attention_heads}
        biases = {name: shape[:-1] for name, (shape, _) in linears.items()} | {"ffn_gate_inp": experts}
        layer |= {f"{name}.bias": (torch.zeros(shape).numpy(), "F32") for name, shape in biases.items()}
    else:
        vectors = {
            "attn_norm": hidden,
            "ffn_norm": hidden,
            "attn_q_norm": config.head_dim,
            "attn_k_norm": config.head_dim,
        }
    layer |= {f"{name}.weight": (torch.ones(size).numpy(), "F32") for name, size in vectors.items()}
    yield from ((f"{name}.weight", *_random((config.vocab_size, hidden), head)) for name in ("token_embd", "output"))
    yield "output_norm.weight", torch.ones(hidden).numpy(), "F32"
    for number in range(config.num_hidden_layers):
        yield f"blk.{number}.ffn_gate_inp.weight", *_random((experts, hidden), "F32")
        yield from ((f"blk.{number}.{name}", *stored) for name, stored in layer.items())


def _random(shape, type):
    def draw(some):
        return torch.from_numpy(gguf.quantize(models.normal((some[0], shape[-1])).float().numpy(), _TYPES[type]))

    return models.repeated((*shape[:-1], draw((1,)).shape[1]), draw).numpy(), type
