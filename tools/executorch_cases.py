"""Writes what ExecuTorch's Arm back end emits for MX layers, with their eager results, for tools/outside_suites.

python tools/executorch_cases.py FOLDER

ExecuTorch pins its own torch and tosa-tools, so run this in an environment of its own. It does not need scaledmm.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from executorch.backends.arm.ao_ext import MXFPOpConfig, to_mxfp
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from safetensors.torch import save_file
from torch.nn import Conv2d, Linear, ReLU, Sequential

E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


def cases():
    """A name, the element type, the layer and its input."""
    yield "linear_e4m3", E4M3, Linear(96, 20), torch.randn(4, 96)
    yield "linear_e5m2", torch.float8_e5m2, Linear(96, 20, bias=False), torch.randn(96)
    yield "linear_fp4", FP4, Linear(96, 20), torch.randn(2, 4, 96)
    yield "linear_e2m3", "fp6_e2m3", Linear(96, 20), torch.randn(2, 3, 4, 96)
    yield "linear_e3m2", "fp6_e3m2", Linear(96, 20), torch.randn(5, 96)
    yield "mlp_bf16", E4M3, Sequential(Linear(64, 32), ReLU(), Linear(32, 8)).bfloat16(), torch.randn(3, 64).bfloat16()
    yield "conv_e4m3", E4M3, Conv2d(32, 8, 3, padding=1), torch.randn(1, 32, 6, 6)
    yield "conv_fp4", FP4, Conv2d(64, 6, (2, 3), stride=2, dilation=(2, 1), bias=False), torch.randn(2, 64, 7, 9)


def write(folder, element, layer, x):
    module = Sequential(layer).eval()
    to_mxfp(module, MXFPOpConfig(weight_dtype=element))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        spec = TosaCompileSpec("TOSA-1.1+FP+mxfp+bf16").dump_intermediate_artifacts_to(scratch)
        config, program = EdgeCompileConfig(_check_ir_validity=False), torch.export.export(module, (x,))
        to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(spec)], compile_config=config)
        (emitted,) = Path(scratch).rglob("*.tosa")
        shutil.copy(emitted, folder / "model.tosa")
    save_file({"input_0": x, "output_0": module(x).detach().contiguous()}, folder / "eager.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, *case in cases():
        write(Path(sys.argv[1], name), *case)
