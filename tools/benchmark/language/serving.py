"""Eight clients that stream from `scaledmm serve`, beside `generate` on their batch and llama.cpp's server."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import transformers

from language import models, peers
from language.engines import CONTEXT, SEQUENCES, Peer
from scaledmm.evaluation.texts import sentences

TOKENS = 128


def serving(bench):
    """New tokens a second, from the first request to the last token. No prompt comes twice, so no cache helps."""
    folder, recipe = models.checkpoint("smollm2", bench.work), (bench.recipes or ["nvfp4a8"])[0]
    ours = peers.Ours(bench, folder, head="int8", context=CONTEXT, rows=SEQUENCES, **peers.choices(recipe))
    served, threads = ours.model._decoder.executable.folder.path, bench.threads
    servers = {"`scaledmm serve`": [Path(sys.executable).with_name("scaledmm"), "serve", served, "--threads", threads]}
    if bench.llama_cpp:
        peer = Peer("llama.cpp", bench.llama_cpp)
        file = peer.quantised(folder, kind := peer.kind(recipe, folder), bench.work)
        options = "-m", file, "-t", threads, "-np", SEQUENCES, "-c", SEQUENCES * CONTEXT
        servers[f"`llama-server`, {kind}"] = [peer.program("llama-server"), *options]
    with contextlib.ExitStack() as stack:
        engines = {"`generate`": _generating(ours.model, folder)}
        engines |= {name: stack.enter_context(_started(command)) for name, command in servers.items()}
        alike = {name: _count_alike(engine) for name, engine in engines.items()}
        seconds = bench.turns({name: _timed(engine) for name, engine in engines.items()}, lambda timed: timed())
    yield ["", "Tokens/s", "Over `generate`", "Greedy answers that are the same alone"]
    for name, each in seconds.items():
        yield [name, SEQUENCES * TOKENS / each, seconds["`generate`"] / each, f"{alike[name]} of {SEQUENCES}"]


def _count_alike(engine):
    prompts = sentences(SEQUENCES)
    together = engine(prompts)
    return sum(engine([prompt]) == [answer] for prompt, answer in zip(prompts, together, strict=True))


def _timed(engine):
    rounds = itertools.count()

    def seconds():
        number = next(rounds)
        prompts = [f"{number}. {text}" for text in sentences(SEQUENCES)]
        start = time.perf_counter()
        engine(prompts)
        return time.perf_counter() - start

    return seconds


def _generating(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def answers(prompts):
        given = tokenizer(prompts, padding=True, return_tensors="np")
        return model.generate(**given, max_new_tokens=TOKENS, eos_token_id=[], do_sample=False)[:, -TOKENS:].tolist()

    return answers


@contextlib.contextmanager
def _started(command):
    """Gives a function that streams the answer to each prompt, all at once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = list(map(str, [*command, "--port", port]))
    with (
        subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client,
        ThreadPoolExecutor(SEQUENCES) as pool,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} ended; run it to see why")
                time.sleep(0.1)
            yield lambda prompts: list(pool.map(lambda prompt: _answer(client, prompt), prompts))
        finally:
            process.kill()


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx2.ConnectError:
        return False


def _answer(client, prompt):
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.raise_for_status().iter_lines()
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    if (count := events[-1]["usage"]["completion_tokens"]) != TOKENS:
        raise SystemExit(f"an answer has {count} tokens, and not {TOKENS}")
    return "".join(choice["text"] for event in events for choice in event["choices"])
