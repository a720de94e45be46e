"""Times each kind of op on one thread, at a size and at ten times that size, beside eager.

python tools/op_growth.py [--rows 4000] [--ops sort cumsum]
"""

import argparse
import sys
import time
import timeit
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F

import scaledmm

_WIDTH = 64
_ALLOWED = 2.0  # times eager's growth, or tenfold if that is more: a cache that holds only the small case costs as much


def _shifted(x: torch.Tensor, i: torch.Tensor) -> torch.Tensor:
    h = x * 2
    h[1:] = h[:-1].clone()
    return h


# Of x [rows, 64], and of one index of a row for each row.
OPS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "elementwise": lambda x, i: (x * 2 + 1).tanh(),
    "cast": lambda x, i: x.to(torch.float8_e4m3fn),
    "transpose": lambda x, i: x.t().contiguous(),
    "cat and pad": lambda x, i: F.pad(torch.cat([x, x[::2]]), (1, 1)),
    "slice assignment": _shifted,
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None].expand(x.shape)),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None].expand(x.shape), x),
    "nonzero": lambda x, i: (x > 0).nonzero(),
    "sum": lambda x, i: x.sum(),
    "sum of columns": lambda x, i: x.sum(0),
    "argmax": lambda x, i: x.flatten().argmax(),
    "cumsum": lambda x, i: x.flatten().cumsum(0),
    "cumsum of columns": lambda x, i: x.cumsum(0),
    "softmax": lambda x, i: x.flatten().softmax(0),
    "sort": lambda x, i: x.flatten().sort(),
    "topk": lambda x, i: x.flatten().topk(50),
    "searchsorted": lambda x, i: torch.searchsorted(i.cumsum(0), i),
    "histc": lambda x, i: x.histc(100, -3, 3),
    "pooling": lambda x, i: F.avg_pool1d(x.t(), 3),
    "mm": lambda x, i: x.t() @ x,
    "convolution": lambda x, i: F.conv1d(x.t()[None], x[:3].t()[None]),
}


class _Op(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = OPS[name]

    def forward(self, x: torch.Tensor, i: torch.Tensor) -> object:
        return self.function(x, i)


def _seconds(function: Callable[..., object], inputs: tuple[torch.Tensor, ...]) -> float:
    return min(timeit.repeat(lambda: function(*inputs), timer=time.process_time, number=1, repeat=7))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=OPS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "the program holds no quantised matmul")
    sizes = [
        (torch.randn(rows, _WIDTH), torch.randint(rows, (rows,))) for rows in (arguments.rows, 10 * arguments.rows)
    ]
    rows, too_fast = {0: torch.export.Dim.AUTO}, False
    print("| Op | Growth | Eager's growth | Time over eager's, at the larger size |\n|---|---:|---:|---:|")
    for name in arguments.ops:
        model = scaledmm.compile(torch.export.export(_Op(name), sizes[0], dynamic_shapes=(rows, rows)), threads=1)
        ours, eager = ([_seconds(function, inputs) for inputs in sizes] for function in (model, _Op(name)))
        growth, eagers = ours[1] / ours[0], eager[1] / eager[0]
        too_fast |= growth > _ALLOWED * max(eagers, 10)
        print(f"| {name} | {growth:.0f} | {eagers:.0f} | {ours[1] / eager[1]:.1f} |", flush=True)
    return too_fast


if __name__ == "__main__":
    sys.exit(main())
