"""Single layers of the kinds that stand between a model's quantised matmuls."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

import scaledmm

TYPES = ("float32", "bfloat16")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def spelled_out(q, k, v):
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(-1) @ v


def cases():
    """Each module in float32, with its inputs."""
    shapes = (1, 12, 64, 64), (4, 12, 256, 32), (1, 12, 197, 64), (1, 6, 1500, 64), (1, 2, 8192, 64)
    found = {
        f"SDPA, {' x '.join(map(str, shape))}": (Function(F.scaled_dot_product_attention), [shape] * 3)
        for shape in shapes
    }
    found |= {
        "Matmul, softmax, matmul, 1 x 12 x 197 x 64": (Function(spelled_out), [shapes[2]] * 3),
        "Convolution 3 x 3, 64 channels, 56 x 56": (nn.Conv2d(64, 64, 3, padding=1), [(1, 64, 56, 56)]),
        "Convolution 3 x 3, depthwise, 128 x 56 x 56": (
            nn.Conv2d(128, 128, 3, padding=1, groups=128),
            [(1, 128, 56, 56)],
        ),
        "Convolution to 768 of 16 x 16 patches": (nn.Conv2d(3, 768, 16, 16), [(1, 3, 224, 224)]),
        "Convolution of Whisper's stem, stride 2": (nn.Conv1d(384, 384, 3, 2, 1), [(1, 384, 3000)]),
        "bmm, 48 x 256 x 32 x 256": (Function(torch.bmm), [(48, 256, 32), (48, 32, 256)]),
        "LayerNorm, 1024 x 384": (nn.LayerNorm(384), [(1024, 384)]),
        "GELU, 1024 x 1536": (nn.GELU(), [(1024, 1536)]),
        "GELU by tanh, 1024 x 1536": (nn.GELU("tanh"), [(1024, 1536)]),
        "SiLU, 1024 x 1536": (nn.SiLU(), [(1024, 1536)]),
        "Residual, 1024 x 384": (Function(torch.add), [(1024, 384)] * 2),
    }
    return {label: (module, tuple(map(torch.randn, shapes))) for label, (module, shapes) in found.items()}


def add_options(parser):
    parser.add_argument("--only", metavar="TEXT", nargs="+", default=[""], help="the layers whose names hold one")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1])


def layers(bench):
    """Each unquantised layer's speed over eager's in the same type, for each number of threads."""
    yield ["Layer", *bench.types]
    for label, case in cases().items():
        if any(text in label for text in bench.only):
            yield [label, *(tuple(_speeds(bench, label, *case, name)) for name in bench.types)]


def _speeds(bench, label, module, inputs, name):
    dtype = getattr(torch, name)
    module, inputs = copy.deepcopy(module).to(dtype).requires_grad_(False), tuple(x.to(dtype) for x in inputs)
    folder = bench.compiled(f"layer {label} {name}", lambda: scaledmm.compile(module, inputs))
    for threads in bench.threads:
        entrants = {"eager": module, "ours": scaledmm.load(folder, threads)}
        ms = bench.race({who: functools.partial(each, *inputs) for who, each in entrants.items()}, threads)
        yield ms["eager"] / ms["ours"]
