"""The engines to compare. Each has `prefill(tokens)` and `decode(token)`, which return the likeliest next token."""

import ctypes
import json
import sys

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

import scaledmm
from scaledmm.checkpoints.sources import weight_files


class Ours:
    def __init__(self, folder, recipe, threads, head=None):
        self.model, self.tokens = scaledmm.from_pretrained(folder, quantize=recipe, threads=threads, head=head), None

    def prefill(self, tokens):
        if self.tokens:
            self.tokens.close()
        self.model._decoder.forget()  # or a repeated prompt would not be computed
        self.tokens = self.model.stream([tokens], max_new_tokens=sys.maxsize, eos_token_id=[])
        return next(self.tokens)

    def decode(self, token):
        """`token` is the one that came last, which the stream continues from by itself."""
        return next(self.tokens)


class Eager:
    def __init__(self, folder, dtype, threads):
        torch.set_num_threads(threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def prefill(self, tokens):
        self.cache = transformers.DynamicCache(config=self.model.config)
        return self._run(tokens)

    def decode(self, token):
        return self._run([token])

    @torch.inference_mode()
    def _run(self, tokens):
        return int(self.model(torch.tensor([tokens]), cache=self.cache, logits_to_keep=1).logits.argmax())


class LlamaCpp:
    """Through its C interface, with its defaults: weights repacked for the host, and a float16 cache."""

    def __init__(self, folder, kind, threads, work, head=None):
        import llama_cpp

        self.api = api = llama_cpp
        api._logger.set_verbose(False)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(
            bytes(self._quantised(folder, kind, "Q8_0" if head else "BF16", work)), api.llama_model_default_params()
        )
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 1024, threads, threads
        self.context = api.llama_init_from_model(model, settings)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def prefill(self, tokens):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        return self._run(tokens)

    def decode(self, token):
        return self._run([token])

    def _run(self, tokens):
        array = (self.api.llama_token * len(tokens))(*tokens)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return int(np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), [self.vocabulary]).argmax())

    def _quantised(self, folder, kind, head, work):
        """Every linear in `kind`, and the embedding and the head in `head`, which is as wide as our head."""
        import gguf

        path, wide = (work / f"{folder.name}-{suffix}.gguf" for suffix in (f"{kind}-{head}", "bf16"))
        if not wide.exists():
            _write_gguf(folder, wide)
        if not path.exists():
            settings = self.api.llama_model_quantize_default_params()
            settings.ftype, settings.pure = getattr(self.api, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
            settings.output_tensor_type = settings.token_embedding_type = gguf.GGMLQuantizationType[head]
            if self.api.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not quantise {wide}")
        return path


def _write_gguf(folder, path):
    import gguf

    config = transformers.LlamaConfig(**json.loads((folder / "config.json").read_text()))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in weight_files(folder):
        for name, tensor in load_file(file).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            renamed = names.get_name(name, try_suffixes=(".weight",))
            if tensor.ndim == 1:
                writer.add_tensor(renamed, tensor.float().numpy())
            else:
                writer.add_tensor(renamed, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
