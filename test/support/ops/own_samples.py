"""Samples for the rows that OpInfo has none for. Each is a function of a 7 x 5 tensor, whose rows may be dynamic."""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def _assigned(x):
    y = x.clone()
    y[:, torch.tensor([3, -5])] = x[:, :1]
    y[1:3] = 7
    return y


def _asserted(x):
    torch._assert_async((x == x).all(), "a NaN")
    return x + x


def _numbers(x, *numbers):
    return [x.new_full((), number, dtype=torch.float32) for number in numbers]


def _whole_sizes(x):
    n = x.shape[0]
    return _numbers(x, torch.sym_max(n, 9), torch.sym_min(n, 9), (3 - n) % 4, (3 - n) // 4, 50 % -n, n * n + 1, -n)


def _fractional_sizes(x):
    half = x.shape[0] / 2
    bounded = torch.sym_max(half, 4.0), torch.sym_min(half, 4.0)
    rounded = math.ceil(half), math.floor(half), math.trunc(1.5 - half)
    return _numbers(x, *bounded, *rounded, half * 0.3 + 1, torch.sym_sqrt(half), half**-0.5)


def _compared_sizes(x, n):
    relations = n == 10, n != 10, n < 10, n <= 10, n > 6, n >= 7
    combined = relations[3] & relations[4], relations[0] | relations[2], torch.sym_not(relations[3] & relations[4])
    return _numbers(x, *(torch.sym_ite(relation, x.shape[0], x.shape[0] * 2) for relation in (*relations, *combined)))


OWN = {
    "casts": {
        "to each type": lambda x: [x.abs().to(t) for t in (torch.half, torch.uint8, torch.int64, torch.bool)],
        "to float64": lambda x: x.double(),
        "other spellings": lambda x: [
            x.type_as(x > 0),
            torch.ops.prims.convert_element_type(x, torch.int16),
            aten._to_copy(x, dtype=torch.half),
        ],
        "to FP8": lambda x: x.to(torch.float8_e5m2).float(),
    },
    "bit_views": {"as bytes": lambda x: x.view(torch.uint8)},
    "aliases": {
        "copies": lambda x: [
            x.clone(),
            aten.alias(x),
            x.detach(),
            x.t().contiguous(),
            aten._unsafe_view(x, [-1]),
            x.reshape(-1, 1, 5).squeeze(1),
        ],
    },
    "operators": {
        "bits": lambda x: [x & 5, x | 6, x ^ x.flip(0), x << 2, x >> 1],
    },
    "indexing": {
        "last of each row": lambda x: x[torch.arange(x.shape[0]), x.float().argmax(1)],
        "reversed": lambda x: x.flip(0),
        "axes apart": lambda x: x[:, None, :, None].expand(-1, 2, -1, 3)[
            :, torch.tensor([1, -2]), :, torch.tensor([[2], [0]])
        ],
    },
    "assignment": {
        "columns and rows": _assigned,
        "scattered": lambda x: x.scatter(1, (x[:, :1] > 0).long(), x * 2),
        "accumulated": lambda x: x.new_zeros(3, 2).index_put((x.long() % 3,), x[..., None], accumulate=True),
    },
    "sizes": {
        "whole": _whole_sizes,
        "fractional": _fractional_sizes,
        "rounded quotients": lambda x: x[: math.ceil(x.shape[0] / 3)] * math.floor(x.shape[0] / 2),
        "as factors": lambda x: x * (torch.sym_sqrt(x.shape[0] / 2) + (x.shape[0] / 2) ** -0.5),
        "compared": lambda x: _compared_sizes(x, x.shape[0]),
        "compared as floats": lambda x: _compared_sizes(x, x.shape[0] / 1),
        "padded to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)),
        "padded to a least size": lambda x: F.pad(x, (0, 0, 0, torch.sym_max(9, x.shape[0]) - x.shape[0]), value=1),
    },
    "products": {"plus a row": lambda x: torch.addmm(x[0], x, x.t() @ x)},
    "assertions": {"on a tensor": _asserted},
    "items": {"as a factor": lambda x: x.float() * x[1, 1].item() + aten._local_scalar_dense(x[2, 2])},
}
