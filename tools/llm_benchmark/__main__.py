"""Measures compiled checkpoints, and prints the tables of docs/checkpoint-speed.md.

    python tools/llm_benchmark chart --ik-llama CLONE   speed against KL, beside ik_llama.cpp, as JSON and SVG too
    python tools/llm_benchmark speed smollm2            tokens a second, beside llama.cpp
    python tools/llm_benchmark quality                  each `quantize` recipe's perplexity and KL on SmolLM2
    python tools/llm_benchmark compile 8b               time and peak memory of a compile, and of a run

`chart` needs gguf, matplotlib, a C++ compiler, and a clone of ikawrakow/ik_llama.cpp (tested at 8337e4cd3) after
`cmake -B build && cmake --build build --target llama`. `speed` needs gguf, and llama-cpp-python built for this host.
Models, and ik_llama.cpp's files and distances, are kept in --work between runs; empty it for another build of a peer.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

import models

# Each is imported only when it is asked for, since each needs other packages.
_TABLES = {"chart": "chart", "speed": "speed", "quality": "quality", "compile": "compiles"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=_TABLES)
    parser.add_argument("model", nargs="?", choices=("smollm2", *models.SHAPES), default="smollm2")
    parser.add_argument(
        "--recipes",
        nargs="*",
        help="values of `quantize`, as in fp8, or calibrated as in nvfp4a8:self; with experts, `stored` or `int8`",
    )
    parser.add_argument("--layers", type=int, help="of a random model, in place of its shape's")
    parser.add_argument("--prompt", type=int, default=32, help="speed: the tokens before the decoded ones")
    parser.add_argument("--eager", action="store_true", help="speed: time transformers too")
    parser.add_argument("--head", choices=["int8"], help="speed, quality: an 8-bit head, in llama.cpp too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many counts")
    parser.add_argument("--text", type=Path, help="a text in place of Python's language reference")
    parser.add_argument("--ik-llama", metavar="CLONE", type=Path, help="chart: the peer's folder")
    parser.add_argument("--no-timing", action="store_true", help="chart: only the distances, and so no drawing")
    parser.add_argument("--output", type=Path, default=Path("docs/language_models"), help="chart: gets .json and .svg")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "scaledmm-llm-benchmark"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    header, *rows = importlib.import_module(_TABLES[arguments.table]).table(arguments)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
