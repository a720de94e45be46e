"""Times a 4096-wide linear through torch.compile beside scaledmm.compile, and prints docs/torch-compile.md's table.

python tools/torch_compile_benchmark.py
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from benchmark import SIDE, race, table

import scaledmm

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support import torchao_models

ROWS = (1, 16, 256)
NAMES = {"mxfp4": "MXFP4", "fp8_per_row": "FP8 row-wise"}


def rows(recipe: str) -> list[list[object]]:
    inputs = functools.partial(torchao_models.activations, width=SIDE)
    layer = torchao_models.quantise(torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE)).bfloat16(), recipe, inputs(8))
    ahead = scaledmm.compile(layer, (inputs(32),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), threads=1)

    def calling_ahead(graph: torch.fx.GraphModule, examples: list[object]) -> Callable[..., tuple[torch.Tensor]]:
        """A back end that adds nothing to Dynamo's own cost."""
        index = next(i for i, x in enumerate(examples) if type(x) is torch.Tensor and x.dim() == 2)
        return lambda *args: (ahead(args[index]),)

    torch.compiler.reset()
    models = {
        "torch.compile": torch.compile(layer, backend="scaledmm", fullgraph=True, options={"threads": 1}),
        "Dynamo alone": torch.compile(layer, backend=calling_ahead, fullgraph=True),
        "ahead": ahead,
    }
    found = []
    for m in ROWS:
        x = inputs(m)
        for model in models.values():
            torch.testing.assert_close(model(x), ahead(x))
        ms = race({name: [functools.partial(model, x)] * max(3, 64 // m) for name, model in models.items()}, rounds=15)
        found.append([NAMES[recipe], m, ms["ahead"], *(ms[name] / ms["ahead"] for name in list(models)[:2])])
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = "Recipe", "M", "`scaledmm.compile`, ms", "`torch.compile` over that", "Dynamo alone over that"
    table(header, (row for recipe in NAMES for row in rows(recipe)))
