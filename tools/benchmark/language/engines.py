"""Each width of weights beside the faster of llama.cpp and ik_llama.cpp, which run in their own batched benchmark."""

import functools
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers

from language import models, peers

PREFILL, PROMPT, DECODE, SEQUENCES = 512, 32, 16, 8
RECIPES = ("nvfp4a8", "mxfp6a8", "mxint8a8")
CONTEXT = 1024
_BUILD = "cmake -B build && cmake --build build --target llama-batched-bench llama-quantize llama-server"
_ROW = re.compile(r"^\|((?: *[\d.]+ *\|){10})", re.MULTILINE)


def engines(bench):
    """Decode, prefill and eight sequences, as multiples of the faster peer's speed. Every head has 8 bits."""
    given = [Peer("llama.cpp", bench.llama_cpp), Peer("ik_llama.cpp", bench.ik_llama, ((), ("-rtr",)))]
    given = [peer for peer in given if peer.folder]
    kinds = ["Decode, tokens/s", "Prefill, tokens/s", f"{SEQUENCES} sequences, tokens/s"]
    yield ["Model", "Engine", *kinds, "Decode / reading the weights"]
    for model in bench.models:
        folder = models.checkpoint(model, bench.work, layers=bench.layers)
        for recipe in bench.recipes or RECIPES:
            yield from _rows(bench, model, folder, recipe, given)


def _rows(bench, model, folder, recipe, given):
    """A peer's better form counts for each figure."""
    ours = peers.Ours(bench, folder, head="int8", context=CONTEXT, rows=SEQUENCES, **peers.choices(recipe))
    entrants = {"ours": functools.partial(_seconds_a_token, ours.model._decoder)}
    entrants["reading"] = _reading(ours.model._decoder.executable.folder.path / "weights.safetensors", bench.threads)
    for peer in given:
        file = peer.quantised(folder, peer.kind(recipe, folder), bench.work)
        entrants |= {(peer, form): functools.partial(peer.measure, file, bench.threads, form) for form in peer.forms}
    seconds = bench.turns(entrants, lambda entrant: entrant(), 3)
    theirs = {peer: 1 / np.min([seconds[peer, form] for form in peer.forms], 0) for peer in given}
    speeds = 1 / seconds["ours"]
    cells = [f"{speed:.1f}" for speed in speeds]
    if theirs:
        ratios = speeds / np.max(list(theirs.values()), 0)
        cells = [f"{cell} ({ratio:.2f})" for cell, ratio in zip(cells, ratios, strict=True)]
    yield [model, f"scaledmm {recipe}", *cells, float(seconds["reading"][0] * speeds[0])]
    for peer, each in theirs.items():
        yield ["", f"{peer.name} {peer.kind(recipe, folder)}", *(f"{speed:.1f}" for speed in each), ""]


def _seconds_a_token(decoder):
    """In decode, in prefill and in a batch. Like the peers', each is a mean, after a run that warms the pages."""

    def run(sequences, prompt, steps):
        decoder.forget()
        generation = decoder.generation({"max_new_tokens": 1 + steps, "eos_token_id": [], "do_sample": False}, None)
        prompts = np.random.default_rng(0).integers(1000, size=(sequences, prompt))
        with decoder.submitted([decoder.continuation(each, generation) for each in prompts]):
            start = time.perf_counter()
            decoder.step()
            prefilled = time.perf_counter()
            for _ in range(steps):
                decoder.step()
            return (prefilled - start) / prompt, (time.perf_counter() - prefilled) / max(1, steps * sequences)

    run(1, 16, 2)
    return np.array([run(1, PROMPT, DECODE)[1], run(1, PREFILL, 0)[0], run(SEQUENCES, PROMPT, DECODE)[1]])


def _reading(file, threads):
    """Each thread reads its share of the mapped weights several times, so that waking it does not count."""
    words = np.asarray(np.memmap(file, np.int32, "r", shape=(file.stat().st_size // 4,)))

    def seconds():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.max, shares := np.array_split(words, threads)))
            start = time.perf_counter()
            list(pool.map(lambda share: [share.max() for _ in range(DECODE)], shares))
            return np.full(3, (time.perf_counter() - start) / DECODE)

    return seconds


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path | None  # a clone that is built, or the folder of its programs
    forms: tuple[tuple[str, ...], ...] = ((),)  # its options; ik_llama.cpp's repacking is not always the faster

    def kind(self, recipe, folder):
        """Its type of about the recipe's width. Q6_K needs rows of whole 256s, and would else fall back to 8 bits."""
        if "fp6" not in recipe:
            return "Q4_0" if "fp4" in recipe else "Q8_0"
        if self.name == "ik_llama.cpp":
            return "Q6_0"
        return "Q5_1" if transformers.AutoConfig.from_pretrained(folder).hidden_size % 256 else "Q6_K"

    def quantised(self, folder, kind, work):
        from language import gguf_files

        path = work / f"{folder.name}-{kind}-Q8_0.gguf"
        if not path.exists():
            wide = ["--pure", "--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"]
            self._run("llama-quantize", *wide, gguf_files.in_bfloat16(folder, work), path.with_suffix(".partial"), kind)
            path.with_suffix(".partial").rename(path)
        return path

    def measure(self, file, threads, form):
        def rows(prompt, steps, sequences):
            options = "-m", file, "-t", threads, "-tb", threads, "-c", CONTEXT, "-b", PREFILL, "-ub", PREFILL, *form
            printed = self._run("llama-batched-bench", *options, "-npp", prompt, "-ntg", steps, "-npl", sequences)
            found = [[float(cell) for cell in row.split("|")[:-1]] for row in _ROW.findall(printed)]
            if len(found) != len(str(sequences).split(",")):
                raise SystemExit(f"{self.name} printed no whole table:\n{printed[-2000:]}")
            return found

        (prefill,), (one, batch) = rows(PREFILL, 1, 1), rows(PROMPT, DECODE, f"1,{SEQUENCES}")
        return 1 / np.array([one[7], prefill[5], batch[7]])  # its columns S_TG and S_PP

    def program(self, name):
        places = (self.folder / within / name for within in ("build/bin", "bin", ""))
        if (path := next((each for each in places if each.is_file()), None)) is None:
            raise SystemExit(f"{self.folder} has no {name}; in a clone of {self.name}, run: {_BUILD}")
        return path

    def _run(self, name, *arguments):
        """In a temporary folder, since ik_llama.cpp leaves a log where it runs."""
        words = [str(each.resolve() if isinstance(each, Path) else each) for each in (self.program(name), *arguments)]
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(words, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
        return f"{done.stdout}\n{done.stderr}"
