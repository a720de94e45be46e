"""Compiled checkpoints, beside llama.cpp and ik_llama.cpp.

All need gguf. `engines` takes clones of ggml-org/llama.cpp and ikawrakow/ik_llama.cpp (tested at 8337e4cd3), after
`cmake -B build && cmake --build build`. `serving` takes the first of them. `chart` needs the second, matplotlib and a
C++ compiler. `speed` needs llama-cpp-python, built for this host.
The peers' files and distances are kept in --work; empty it for another build of a peer.
"""

import os
from pathlib import Path

from language import models
from language.charts import chart
from language.compiles import start
from language.distances import quality
from language.engines import engines
from language.serving import serving
from language.speeds import speed

__all__ = ["add_options", "chart", "engines", "quality", "serving", "speed", "start"]


def add_options(parser):
    parser.epilog = __doc__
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
    parser.add_argument("--text", type=Path, help="a text in place of Python's language reference")
    clone = os.environ.get("IK_LLAMA")
    parser.add_argument("--ik-llama", metavar="CLONE", type=Path, default=clone, help="the peer's folder, or $IK_LLAMA")
    clone = os.environ.get("LLAMA_CPP")
    parser.add_argument("--llama-cpp", metavar="CLONE", type=Path, default=clone, help="the same, or $LLAMA_CPP")
    dense = [name for name in ("smollm2", *models.SHAPES) if not models.has_experts(name)]
    parser.add_argument("--models", nargs="+", choices=dense, default=["smollm2", "1b"], help="engines: its models")
    parser.add_argument("--output", type=Path, default=Path("docs/language_models"), help="chart: gets .json and .svg")
