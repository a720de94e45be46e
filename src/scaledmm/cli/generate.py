"""Continue a prompt with a Hugging Face checkpoint, or with a folder compiled from one.

The prompt goes through the chat template, if there is one. Text streams to stdout, and the speed goes to stderr.
Decoding is greedy unless --temperature, --top-k or --top-p is given. Compiles are cached.

Example:
  scaledmm generate HuggingFaceTB/SmolLM2-135M-Instruct --quantize fp8 --prompt "What is a compiler?"
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable, Iterator

from scaledmm.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CHECKPOINT|MODEL", help="a folder or a hub id")
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the text to answer or to continue")
    parser.add_argument(
        "--quantize",
        metavar="RECIPE",
        help="quantise an ordinary checkpoint: fp8, mxfp8, mxfp4 or nvfp4, or only its weights: mxfp4a16 or nvfp4a16",
    )
    common.add_revision(parser)
    parser.add_argument("--target", help="a name that `scaledmm targets` lists (default: this CPU)")
    parser.add_argument("--threads", metavar="N", type=int, help="CPU threads (default: one a core)")
    parser.add_argument("--device", metavar="N", help="the index of the GPU to run on (default: 0)")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--temperature", metavar="T", type=float, help="sample at this temperature")
    parser.add_argument("--top-k", metavar="K", type=int, help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--seed", metavar="N", type=int, help="make sampling repeatable")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm import checkpoints
    from scaledmm.runtime.llm import sampling, settings
    from scaledmm.runtime.llm.language_model import LanguageModel
    from scaledmm.runtime.llm.text import Tokenizer

    # What can be wrong with the request is found before the compile.
    choices = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p")}
    sampling.Sampling.of(None, **choices)
    sampling.generator(arguments.seed)
    sampling.check_count("--max-new-tokens", arguments.max_new_tokens)
    folder = common.checkpoint(arguments)
    tokenizer = Tokenizer(folder)
    prompt = tokenizer.encode(arguments.prompt, chat=not arguments.raw)
    executable = checkpoints.executable(
        folder, arguments.target, arguments.quantize, None, arguments.threads, arguments.device
    )
    model, stored = LanguageModel(executable), settings.of_folder(executable.folder)

    stops = [*stored.stop_tokens, *tokenizer.stop_tokens]
    tokens = model.stream([prompt], arguments.max_new_tokens, **choices, seed=arguments.seed, eos_token_id=stops)
    times = [time.perf_counter()]
    for piece in tokenizer.stream(prompt, (token for token in _timed(tokens, times) if token not in stops)):
        print(piece, end="", flush=True)
    print(flush=True)
    if len(prompt) + len(times) - 1 == stored.context:
        print(f"the context of {stored.context} tokens is full", file=sys.stderr)
    print(_speeds(len(prompt), times), file=sys.stderr)
    return 0


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _speeds(prompt: int, times: list[float]) -> str:
    """The first token's time is the prompt's."""
    count = len(times) - 1
    prefill = f" at {prompt / (times[1] - times[0]):.1f} tokens/s" if count else ""
    decode = f" at {(count - 1) / (times[-1] - times[1]):.1f} tokens/s" if count > 1 else ""
    return f"prompt: {prompt} tokens{prefill}; generated: {count} tokens{decode}"
