"""Writes whole published models as TOSA, has Arm's tools validate and serialise each, and reads it back.

python tools/tosa_check.py --models minilm --recipes mxfp4 --compile h100 mi355x
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).with_name("model_benchmark")))

import models
from recipes import in_bfloat16, quantised

import scaledmm
from scaledmm.importer.tosa.arm_tools import find


class Prefill(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def smollm2():
    return models.Workload(Prefill(), {"SmolLM2": (torch.randint(1000, (1, 32)),)})


MODELS = {load.__name__: load for load in (models.minilm, models.vit, models.whisper, smollm2)}
RECIPES = ("fp8", "mxfp8", "mxfp4", "nvfp4")


def check(workload, recipe, targets, folder):
    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    program = torch.export.export(quantised(workload, recipe), in_bfloat16(next(iter(workload.inputs.values()))))
    scaledmm.save_program(program, folder / "model.pt2")
    run("scaledmm", "compile", "model.pt2", "--emit", "tosa", "-o", "model.mlir")
    run(find("tosa-opt"), "model.mlir", "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null")
    run(find("tosa-translate"), "model.mlir", "--serialize", "-o", "model.tosa")
    calls = json.loads(run("scaledmm", "inspect", "model.mlir", "--json"))["calls"]
    for target in targets:
        run("scaledmm", "compile", "model.mlir", "--target", target, "-o", "compiled")
    tuned = sum("fused quantiser" in call["kernel"] for call in calls)
    return f"{(folder / 'model.tosa').stat().st_size / 1e6:.0f} MB, {tuned} of {len(calls)} matmuls tuned and fused"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--compile", nargs="+", metavar="TARGET", default=[], help="also compile the TOSA for these")
    arguments = parser.parse_args()
    for name in arguments.models:
        workload = MODELS[name]()
        workload.model.eval().requires_grad_(False)
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}, {recipe}: {check(workload, recipe, arguments.compile, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
