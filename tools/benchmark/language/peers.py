"""The engines to compare. Each has `prefill(tokens)` and `decode(token)`, which return the likeliest next token,
and `logits(ids)`, of one row, which is what `scaledmm.evaluate` calls.
"""

import ctypes
import sys

import numpy as np
import torch
import transformers

import scaledmm
from language import models


def choices(recipe):
    """The options of a recipe's name, which ends in `:self` for one that is calibrated."""
    name, _, calibration = recipe.partition(":")
    return {"quantize": None if name == "None" else name, "calibration": calibration or None}


class Ours:
    def __init__(self, bench, folder, **choices):
        self.name = " ".join([models.name_of(folder), *(f"{key} {value}" for key, value in choices.items() if value)])
        self.model = bench.loaded(self.name, lambda: scaledmm.from_pretrained(folder, **choices), bench.threads)
        self.tokens = None

    def logits(self, ids):
        return self.model(ids)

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
        self.name = f"{models.name_of(folder)} transformers {dtype}"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def prefill(self, tokens):
        self.cache = transformers.DynamicCache(config=self.model.config)
        return self._run(tokens)

    def decode(self, token):
        return self._run([token])

    @torch.inference_mode()
    def logits(self, ids):
        return self.model(ids).logits

    @torch.inference_mode()
    def _run(self, tokens):
        return int(self.model(torch.tensor([tokens]), cache=self.cache, logits_to_keep=1).logits.argmax())


class LlamaCpp:
    """Through its C interface, with its defaults: weights repacked for the host, and a float16 cache."""

    def __init__(self, folder, kind, threads, work, head, context):
        import llama_cpp

        from language import gguf_files

        self.name = f"{models.name_of(folder)} llama.cpp {kind} head {head}"
        self.api = api = llama_cpp
        api._logger.set_verbose(False)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(
            bytes(gguf_files.quantised(folder, kind, "Q8_0" if head else "BF16", work)),
            api.llama_model_default_params(),
        )
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        self.context = api.llama_init_from_model(model, settings)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def prefill(self, tokens):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        return self._run(tokens)

    def decode(self, token):
        return self._run([token])

    def _run(self, tokens):
        array = (self.api.llama_token * len(tokens))(*tokens)
        self._decode(self.api.llama_batch_get_one(array, len(tokens)))
        return int(np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), [self.vocabulary]).argmax())

    def logits(self, ids):
        tokens = ids[0].tolist()
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        array, wanted = (self.api.llama_token * len(tokens))(*tokens), (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        batch = self.api.llama_batch_get_one(array, len(tokens))
        batch.logits = wanted
        self._decode(batch)
        return torch.tensor(
            np.ctypeslib.as_array(self.api.llama_get_logits(self.context), [1, len(tokens), self.vocabulary])
        )

    def _decode(self, batch):
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
