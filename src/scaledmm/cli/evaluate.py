"""Measure how far a quantised model is from its original.

A language model gets its perplexity, the KL of its next token from the original's, and how often their top tokens
agree; so does an encoder-decoder. An embedding model or a classifier gets the distance of its results on the lines of
the text. Any other model needs --input, and gets the distance of its outputs.

Examples:
  scaledmm evaluate HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4a8 --layers
  scaledmm evaluate compiled --against HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt
  scaledmm evaluate mlp --against original.pt2 --input x.safetensors
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from scaledmm.cli import common
from scaledmm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a compiled folder, a checkpoint, or a .pt2 file")
    add = parser.add_argument
    add("--against", metavar="ORIGINAL", help="a checkpoint or a .pt2 file (default: SOURCE, with --quantize)")
    add("--text", metavar="FILE", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--window", metavar="N", type=int, help="the tokens in each window of the text (default: 512)")
    add("--windows", metavar="N", type=int, help="how many windows are taken from the text (default: 8)")
    add("--input", metavar="IN", type=Path, action="append", help="inputs in a file, as for run")
    add("--layers", action="store_true", help="also rank a checkpoint's layers by the harm that each does")
    add("--target", help="a name that `scaledmm targets` lists (default: this CPU)")
    add("--threads", metavar="N", type=int, help="the compiled model's CPU threads (default: one a core)")
    add("--device", metavar="N", help="the index of the GPU to run on (default: 0)")
    add("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    options: dict[str, Any] = {name: getattr(arguments, name) for name in ("target", "threads", "device", "revision")}
    if not common.is_compiled(arguments) and common.is_checkpoint(arguments):
        options |= common.choices(arguments)
    if arguments.against is None and not (arguments.quantize or arguments.head):
        raise InputError(f"give --against with the original of {arguments.source}, or --quantize for a checkpoint")

    from scaledmm.evaluation import evaluate
    from scaledmm.evaluation.distances import Files
    from scaledmm.evaluation.reports import as_json

    options |= {name: getattr(arguments, name) for name in ("text", "window", "windows")}
    inputs = Files(arguments.input) if arguments.input else None
    report = evaluate(arguments.source, arguments.against or arguments.source, inputs, rank=arguments.layers, **options)
    print(as_json(report) if arguments.json else report)
    return 0
