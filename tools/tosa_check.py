"""Writes whole published models as TOSA, has Arm's tools validate and serialise each, and reads it back.

python tools/tosa_check.py --models minilm --recipes mxfp4 --compile h100 mi355x

smollm2_checkpoint goes out with its KV cache. Read back, it must generate what the checkpoint does, and a copy of two
layers must decode in Arm's reference model as it does in eager. minilm_dynamic goes out with a dynamic batch and
length, and is held to eager at several sizes.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.append(str(Path(__file__).with_name("model_benchmark")))

import models
from recipes import inputs_for, quantised

import scaledmm
from scaledmm.checkpoints.models import eager
from scaledmm.checkpoints.models.assembly import assemble
from scaledmm.exporter import reference_model
from scaledmm.importer.tosa.arm_tools import find
from scaledmm.quantisation.conversions import CONVERSIONS

CHECKPOINT, WHOLE = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2_checkpoint"
CONTEXT, NEW_TOKENS = 256, 32


class Prefill(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT)

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def smollm2():
    return models.Workload(Prefill(), {"SmolLM2": (torch.randint(1000, (1, 32)),)})


MODELS = {load.__name__: load for load in (models.minilm, models.vit, models.whisper, smollm2)}
USUAL = ("fp8", "mxfp8", "mxfp4", "nvfp4")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(workload, recipe, targets):
    recipe = f"torchao:{recipe}" if recipe in USUAL else recipe  # whose quantisers are the harder ones to write
    program = torch.export.export(quantised(workload, recipe), inputs_for(recipe, next(iter(workload.inputs.values()))))
    scaledmm.save_program(program, "model.pt2")
    run("scaledmm", "compile", "model.pt2", "--emit", "tosa", "-o", "model.mlir")
    run(find("tosa-opt"), "model.mlir", "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null")
    run(find("tosa-translate"), "model.mlir", "--serialize", "-o", "model.tosa")
    calls = json.loads(run("scaledmm", "inspect", "model.mlir", "--json"))["calls"]
    for target in targets:
        run("scaledmm", "compile", "model.mlir", "--target", target, "-o", "compiled")
    tuned = sum("fused quantiser" in call["kernel"] for call in calls)
    return f"{Path('model.tosa').stat().st_size / 1e6:.0f} MB, {tuned} of {len(calls)} matmuls tuned and fused"


def emit(source, output, *options):
    """Returns the peak of its memory, in MB."""
    process = subprocess.Popen(["scaledmm", "compile", source, "--emit", "tosa", "-o", output, *options])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1000


def check_checkpoint(recipe, targets):
    options = "--quantize", recipe, "--context", str(CONTEXT)
    peak = emit(CHECKPOINT, "model.mlir", *options, "--external-weights")
    run(find("tosa-opt"), "model.mlir", "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null")
    for function in "prefill", "decode":
        emit("model.mlir", "one.mlir", "--function", function)
        run(find("tosa-translate"), "one.mlir", "--serialize", "-o", f"{function}.tosa")
    sizes = (
        f"{file} {Path(file).stat().st_size / 1e6:.0f} MB" for file in ("model.mlir", "model.resources", "decode.tosa")
    )
    yield f"written in {peak:.0f} MB of memory, valid and serialised; {', '.join(sizes)}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    chat = [{"role": "user", "content": "What is a compiler?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    yield decode_in_arm_s_model(prompt[:4], recipe, options)

    run("scaledmm", "compile", "model.mlir", "-o", "compiled")
    report = json.loads(run("scaledmm", "inspect", "compiled", "--json"))
    kernels = [call["kernel"] for call in report["calls"] + report["cached_attention"]]
    original = scaledmm.from_pretrained(CHECKPOINT, quantize=recipe, context=CONTEXT, rows=1)
    found, wanted = (
        llm.generate([prompt], NEW_TOKENS)[0, len(prompt) :] for llm in (scaledmm.load("compiled"), original)
    )
    yield f"read back, {sum('portable' not in kernel for kernel in kernels)} of {len(kernels)} ops are tuned"
    yield f"{len(found)} tokens: {tokenizer.decode(found)!r}"
    assert found.tolist() == wanted.tolist(), f"the checkpoint gives {tokenizer.decode(wanted)!r}"
    yield "the checkpoint gives the same"
    for target in targets:
        run("scaledmm", "compile", "model.mlir", "--target", target, "-o", "compiled")
        yield f"compiled for {target}"


def decode_in_arm_s_model(tokens, recipe, options):
    """Each run hands its variables to the next."""
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, num_hidden_layers=2)
    model.save_pretrained("copy")
    emit("copy", "copy.mlir", *options, "--function", "decode")
    text, errors = Path("copy.mlir").read_text(), []
    in_eager = eager.scheduler(assemble(Path("copy"), recipe, None, context=CONTEXT, rows=1))
    for position, token in enumerate(tokens):
        (raw,) = reference_model.run(text, [np.array([each]) for each in (token, position, 0, 0)], 1, Path.cwd())
        found, (wanted,) = raw.view(np.float32), in_eager.next_logits([np.array(tokens[: position + 1])])
        errors.append(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
        assert found.argmax() == wanted.argmax() and errors[-1] < 2**-7, errors  # a last place of bfloat16
    return f"two layers decode {len(tokens)} tokens in Arm's model, with logits within {max(errors):.1e} of eager's"


def check_encoder(recipe, targets):
    """A last place can flip a code in the next quantiser, and such flips grow from layer to layer. So every result must
    be nearer to eager's than quantising takes it, and some short and padded text, which has no flip, must equal it.
    A recipe that quantises no activation has no flips, and there every text must.
    """
    torch.manual_seed(0)
    workload = models.minilm()
    original = workload.model.eval().requires_grad_(False)
    module = scaledmm.quantize(original, recipe)
    program = torch.export.export(module, workload.inputs["MiniLM 32 x 64"], dynamic_shapes=workload.dynamic_shapes)
    scaledmm.save_program(program, "model.pt2")
    run("scaledmm", "compile", "model.pt2", "--emit", "tosa", "-o", "model.mlir")
    run(find("tosa-opt"), "model.mlir", "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null")
    yield "written with a dynamic batch and length, and valid"

    run("scaledmm", "compile", "model.mlir", "-o", "compiled")
    calls = json.loads(run("scaledmm", "inspect", "compiled", "--json"))["calls"]
    yield f"read back, {sum('portable' not in call['kernel'] for call in calls)} of {len(calls)} matmuls are tuned"
    model = scaledmm.load("compiled")
    for batch, length in (1, 1), (24, 3), (5, 37), (1, 200):
        lengths = length - torch.arange(batch) % length
        inputs = torch.randint(1000, 9000, (batch, length)), (torch.arange(length) < lengths[:, None]).long()
        with scaledmm.emulate():
            wanted = module(*inputs)
        errors, costs = (
            (each(*inputs) - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2)) for each in (model, original)
        )
        is_equal = errors < 1e-5
        yield (
            f"{batch} x {length}: {is_equal.sum()} texts equal eager's, and the mean error is {errors.mean():.1e}, "
            f"where quantising costs {costs.mean():.1e}"
        )
        assert errors.mean() < costs.mean() and (length != 3 or is_equal[lengths < length].any())
        assert is_equal.all() or not recipe.endswith("a16")
    for target in targets:
        run("scaledmm", "compile", "model.mlir", "--target", target, "-o", "compiled")
        yield f"compiled for {target}"


IN_STEPS = {WHOLE: check_checkpoint, "minilm_dynamic": check_encoder}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *IN_STEPS], default=[*MODELS, *IN_STEPS])
    parser.add_argument("--recipes", nargs="+", choices=CONVERSIONS, default=USUAL)
    parser.add_argument("--compile", nargs="+", metavar="TARGET", default=[], help="also compile the TOSA for these")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name in MODELS:
            workload = MODELS[name]()
            workload.model.eval().requires_grad_(False)
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                targets = arguments.compile
                for line in IN_STEPS[name](recipe, targets) if name in IN_STEPS else [check(workload, recipe, targets)]:
                    print(f"{name}, {recipe}: {line}", flush=True)


if __name__ == "__main__":
    main()
