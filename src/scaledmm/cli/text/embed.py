"""Embed lines of text with a Hugging Face checkpoint, or with a folder compiled from one.

Each line of the input gives one line of stdout: its embedding, as a JSON list. Compiles are cached.

Example:
  scaledmm embed sentence-transformers/all-MiniLM-L6-v2 sentences.txt --quantize mxint8a8 -o embeddings.npy
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from scaledmm.cli.text import lines
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import F32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lines.add_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="write an .npy file [lines, width] instead")


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from scaledmm.runtime import tensor_files

    if (output := arguments.output) and output.suffix.lower() != ".npy":
        raise InputError(f"{output} must be an .npy file; for JSON, leave -o out and redirect stdout")
    with lines.opened(arguments) as file:
        model = lines.model(arguments, "embedding")
        results = lines.results(file, lambda group: model.embed(group, **lines.prompt(arguments)))
        if output:
            embeddings = np.concatenate([model.embed([]), *results])
            tensor_files.write(output, {"embeddings": tensor_files.in_memory(F32, embeddings)})
            return 0
        for rows in results:
            print(*(json.dumps(lines.shortest(row)) for row in rows), sep="\n", flush=True)
    return 0
