"""Quantises MLP blocks of SmolLM2-135M with torchao, compiles and verifies them, and times them beside eager.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) on first use.
"""

import argparse
import copy
import sys
import timeit

import scaledmm
import torch
import transformers
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}
PROMPT = "A matrix product sums the products of a row and a column. " * 24


def mlp_inputs(llm):
    """What each layer's MLP sees of a real prompt."""
    seen = []
    hooks = [layer.mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])) for layer in llm.model.layers]
    llm(**transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(PROMPT, return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    return seen


def milliseconds(function, x):
    return 1e3 * min(timeit.repeat(lambda: function(x), number=1, repeat=50))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=ELEMENTS, default="mxfp4")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 15])
    arguments = parser.parse_args()
    element = ELEMENTS[arguments.recipe]

    llm = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).eval()
    inputs, verified = mlp_inputs(llm), True
    for index in arguments.layers:
        bfloat16, x = llm.model.layers[index].mlp, inputs[index]
        float32, quantised = copy.deepcopy(bfloat16).float(), copy.deepcopy(bfloat16)
        quantize_(quantised, MXDynamicActivationMXWeightConfig(activation_dtype=element, weight_dtype=element))
        tokens = ({0: torch.export.Dim.DYNAMIC},)

        report = scaledmm.verify(quantised, (x[:32],), dynamic_shapes=tokens)
        verified &= report.ok
        print(f"\nMLP of layer {index}\n{report}\n\ntokens  {arguments.recipe} ms  bfloat16 ms  float32 ms")
        model = scaledmm.compile(quantised, (x[:32],), dynamic_shapes=tokens)
        for rows in 1, 16, 256:
            times = [milliseconds(f, y[:rows]) for f, y in ((model, x), (bfloat16, x), (float32, x.float()))]
            print("{:6} {:9.3f} {:12.3f} {:11.3f}".format(rows, *times))
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
