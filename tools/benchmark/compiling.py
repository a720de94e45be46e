"""How long a compile takes, by the wall clock, in a new process with an empty cache."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from manual import ROOT

_SMOLLM2 = """
began = time.perf_counter()
import scaledmm
scaledmm.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="nvfp4a8")
"""
_MINILM = """
import scaledmm, torch, transformers
from torchao import quantization as q
model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
class Hidden(torch.nn.Module):
    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).last_hidden_state
module, ids, sizes = Hidden(), torch.randint(1000, (32, 64)), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
module.model = model.bfloat16()
with scaledmm.emulate():
    q.quantize_(module, q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()))
    began = time.perf_counter()
    scaledmm.compile(module, (ids, torch.ones_like(ids)), dynamic_shapes=(sizes, sizes))
"""
CASES = {"SmolLM2-135M, `nvfp4a8`": _SMOLLM2, "MiniLM, torchao's FP8, any batch and length": _MINILM}


def add_options(parser):
    parser.add_argument("--against", metavar="CHECKOUT", type=Path, help="another version's folder, to time in turn")


def compiles(bench):
    """`from_pretrained` with its imports, and `scaledmm.compile` alone."""
    checkouts = [ROOT, *filter(None, [bench.against])]
    yield ["Model", "Seconds", *["The other version", "Share of its time"] * bool(bench.against)]
    for name, script in CASES.items():
        ours, *others = bench.turns(dict(enumerate(checkouts)), functools.partial(seconds, script)).values()
        yield [name, ours, *(figure for other in others for figure in (other, ours / other))]


def seconds(script, checkout):
    command = [sys.executable, "-c", f"import time\n{script}\nprint(time.perf_counter() - began)"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"SCALEDMM_CACHE_DIR": cache, "PYTHONPATH": str(checkout / "src")}
        return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
