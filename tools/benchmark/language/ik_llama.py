"""The calibrated peer: ikawrakow/ik_llama.cpp with an importance matrix, as an engine like those of peers.py."""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers

from language import gguf_files, models

TYPES = ("Q4_0", "IQ4_NL", "Q6_0", "Q8_0")
_TEXTS, _TOKENS = 48, 128  # as many as our own calibration samples
_FLOATS = ctypes.POINTER(ctypes.c_float)


class IkLlama:
    """With its defaults, which include flash attention. `repack` is its option to interleave rows at load."""

    def __init__(self, folder, kind, bench, context, repack=False):
        self.name = f"{models.name_of(folder)} ik_llama.cpp {kind}"
        self.library = _library(bench.ik_llama.resolve(), bench.work)
        file = _quantised(self.library, folder, kind, bench.work)
        self.context = ctypes.c_void_p(self.library.open_model(bytes(file), bench.threads, context, repack))
        if not self.context:
            raise RuntimeError(f"ik_llama.cpp could not load {file}")
        self.vocabulary, self.position = transformers.AutoConfig.from_pretrained(folder).vocab_size, 0

    def prefill(self, tokens):
        self.position = 0
        return int(self._run(tokens).argmax())

    def decode(self, token):
        return int(self._run([token]).argmax())

    def logits(self, ids):
        self.position = 0
        return torch.tensor(self._run(ids[0].tolist(), every=True))[None]

    def _run(self, tokens, every=False):
        count = len(tokens)
        if not (
            logits := self.library.run(self.context, (ctypes.c_int32 * count)(*tokens), count, self.position, every)
        ):
            raise RuntimeError("llama_decode failed")
        self.position += count
        return np.ctypeslib.as_array(logits, [count if every else 1, self.vocabulary])


@functools.cache
def _library(clone, work):
    built, source, result = clone / "build/src/libllama.so", Path(__file__).with_suffix(".cpp"), work / "ik_llama.so"
    if not built.exists():
        raise SystemExit(f"{built} is missing; in a clone, run: cmake -B build && cmake --build build --target llama")
    includes = [f"-I{clone / name}" for name in ("include", "ggml/include")]
    linked = [built, f"-Wl,-rpath,{built.parent}"]
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", *includes, source, *linked, "-o", result], check=True)
    library = ctypes.CDLL(str(result.resolve()))
    library.open_model.restype, library.run.restype = ctypes.c_void_p, _FLOATS
    return library


def _quantised(library, folder, kind, work):
    path = work / f"{folder.name}-ik-{kind}.gguf"
    if not path.exists():
        matrix, partial = _importances(folder, work), path.with_suffix(".partial")
        names = (ctypes.c_char_p * len(matrix))(*(name.encode() for name in matrix))
        columns = (_FLOATS * len(matrix))(*(each.ctypes.data_as(_FLOATS) for each in matrix.values()))
        sizes = (ctypes.c_int * len(matrix))(*map(len, matrix.values()))
        files = bytes(gguf_files.in_bfloat16(folder, work)), bytes(partial)
        if library.quantise(*files, kind.encode(), len(matrix), names, columns, sizes):
            raise RuntimeError(f"ik_llama.cpp could not quantise to {kind}")
        partial.rename(path)
    return path


def _importances(folder, work):
    """Each input's mean square, which is what llama-imatrix gathers. As for ours, the model samples the text itself."""
    path = work / f"{folder.name}-importances.npz"
    if not path.exists():
        model, sums = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}

        def gather(name, _, inputs):
            sums[name] = sums.get(name, 0) + inputs[0].square().sum((0, 1))

        for name, module in model.model.layers.named_modules(prefix="model.layers"):
            if isinstance(module, torch.nn.Linear):
                stored = gguf_files.name_of(f"{name}.weight", model.config)
                module.register_forward_pre_hook(functools.partial(gather, stored))
        torch.manual_seed(0)
        first = torch.randint(model.config.vocab_size // 10, (_TEXTS, 1))
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        model.generate(first, attention_mask=torch.ones_like(first), **sampling)
        np.savez(path, **{name: (total / (_TEXTS * _TOKENS)).numpy() for name, total in sums.items()})
    return dict(np.load(path))
