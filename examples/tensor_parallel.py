"""An MXFP4 MLP whose weights are divided between processes, under torch.compile.

Each process keeps some rows of the first weight and the matching columns of the second, and one all-reduce sums
their results. scaledmm compiles the matmuls and what is between them, and the collective stays in PyTorch.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py
"""

import logging

import scaledmm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization import quantize_

WIDTH, HIDDEN = 256, 1024
FP4 = torch.float4_e2m1fn_x2


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    return layer


def mlp(up, down):
    model = nn.Sequential(linear(up), nn.ReLU(), linear(down))
    quantize_(model, MXDynamicActivationMXWeightConfig(activation_dtype=FP4, weight_dtype=FP4))
    return model


class Shard(nn.Module):
    """The cuts fall between blocks of 32, so each process quantises its part just as one process would."""

    def __init__(self, up, down):
        super().__init__()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if len(up) % (32 * ranks):
            raise SystemExit(f"{len(up)} hidden units do not divide into blocks of 32 among {ranks} processes")
        self.mlp = mlp(up.chunk(ranks, dim=0)[rank], down.chunk(ranks, dim=1)[rank])

    def forward(self, x):
        return all_reduce(self.mlp(x).float(), "sum", dist.group.WORLD).to(x.dtype)


def main():
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("scaledmm").setLevel(logging.INFO)

    torch.manual_seed(0)  # every process draws the same tensors; a real model would load only its own part
    up, down = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
    up, down, x = up.bfloat16(), down.bfloat16(), torch.randn(8, WIDTH).bfloat16()

    y = torch.compile(Shard(up, down), backend="scaledmm", fullgraph=True)(x)

    if dist.get_rank() == 0:
        with scaledmm.emulate():
            whole = mlp(up, down)(x).float()
        error = (y.float() - whole).norm() / whole.norm()
        print(f"{dist.get_world_size()} processes against one in eager: relative error {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
