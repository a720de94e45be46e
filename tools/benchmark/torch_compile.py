"""A 4096-wide linear through torch.compile, beside scaledmm.compile."""

import functools
from collections.abc import Callable

import torch
from support import torchao_models

import scaledmm

SIDE, ROWS = 4096, (1, 16, 256)
NAMES = {"mxfp4": "MXFP4", "fp8_per_row": "FP8 row-wise"}


def rows(bench, recipe):
    torch.manual_seed(0)
    inputs = functools.partial(torchao_models.activations, width=SIDE)
    layer = torchao_models.quantise(torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE)).bfloat16(), recipe, inputs(8))
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    ahead = bench.loaded(f"dynamo {recipe}", lambda: scaledmm.compile(layer, (inputs(32),), dynamic_shapes=dynamic))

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
    for m in ROWS:
        x = inputs(m)
        for model in models.values():
            torch.testing.assert_close(model(x), ahead(x))
        ms = bench.race({name: functools.partial(model, x) for name, model in models.items()})
        yield [NAMES[recipe], m, ms["ahead"], *(ms[name] / ms["ahead"] for name in list(models)[:2])]


def dynamo(bench):
    """What torch.compile adds to a call."""
    yield ["Recipe", "M", "`scaledmm.compile`, ms", "`torch.compile` over that", "Dynamo alone over that"]
    for recipe in NAMES:
        yield from rows(bench, recipe)
