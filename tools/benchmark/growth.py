"""Each kind of op on one thread, at a size and at ten times that size, beside eager."""

import functools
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


def add_options(parser):
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=OPS)


def growth(bench):
    """Fails if an op's time grows much faster than eager's."""
    sizes = [(torch.randn(rows, _WIDTH), torch.randint(rows, (rows,))) for rows in (bench.rows, 10 * bench.rows)]
    too_fast = []
    yield ["Op", "Growth", "Eager's growth", "Time over eager's, at the larger size"]
    for name in bench.ops:
        functions = bench.loaded(f"growth {name}", functools.partial(_compiled, name, sizes[0])), OPS[name]
        calls = (functools.partial(function, *inputs) for function in functions for inputs in sizes)
        small, large, eager_small, eager_large = bench.race(dict(enumerate(calls))).values()
        too_fast += [name] * bool(large / small > _ALLOWED * max(eager_large / eager_small, 10))
        yield [name, round(large / small), round(eager_large / eager_small), large / eager_large]
    if too_fast:
        raise SystemExit(f"these grow too fast: {', '.join(too_fast)}")


def _compiled(name, inputs):
    rows = {0: torch.export.Dim.AUTO}
    return scaledmm.compile(torch.export.export(_Op(name), inputs, dynamic_shapes=(rows, rows)))
