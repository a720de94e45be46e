"""Measures compiled checkpoints, and prints the tables of docs/checkpoints.md.

    python tools/llm_benchmark speed smollm2      tokens a second, and perplexity, beside llama.cpp
    python tools/llm_benchmark perplexity         each `quantize` recipe on SmolLM2
    python tools/llm_benchmark compile 8b         time and peak memory of a compile, and of a run

`speed` needs llama-cpp-python, built for this host, and gguf. Models are kept in --work between runs.
"""

import argparse
import tempfile
from pathlib import Path

import compiles
import models
import perplexity
import speed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("speed", "perplexity", "compile"))
    parser.add_argument("model", nargs="?", choices=("smollm2", *models.SHAPES), default="smollm2")
    parser.add_argument(
        "--recipes", nargs="+", help="values of `quantize`; with experts, `stored` or `int8` activations"
    )
    parser.add_argument("--layers", type=int, help="of a random model, in place of its shape's")
    parser.add_argument("--prompt", type=int, default=32, help="speed: the tokens before the decoded ones")
    parser.add_argument("--eager", action="store_true", help="speed: time transformers too")
    parser.add_argument("--head", choices=["int8"], help="speed, perplexity: an 8-bit head, in llama.cpp too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="speed: the best of this many counts")
    parser.add_argument("--text", type=Path, help="perplexity: a text in place of Python's language reference")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "scaledmm-llm-benchmark"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    header, *rows = {"speed": speed, "perplexity": perplexity, "compile": compiles}[arguments.table].table(arguments)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
