"""A comparison shows something only if most of its expected values are finite, and if they differ from each other.

Each matmul's result is held to that by `assert_within_bound`. What a test gives to `torch.testing.assert_close` and
`assert_same_bits` is held to it as a whole, by conftest.py, unless the test is marked `edge_values`.
"""

import torch
from torch.utils import _pytree as pytree

_FEWEST_TO_DIFFER, _ENOUGH_DISTINCT = 4, 8
_SAMPLE = 4096
compared = []  # by the running test


def assert_finite_and_distinct(expected, what="the test"):
    values = expected.flatten().double()
    finite = values[values.isfinite()]
    assert 2 * len(finite) >= len(values), f"{what}: only {len(finite)} of {len(values)} expected values are finite"
    if len(finite) >= _FEWEST_TO_DIFFER:
        counts = finite.unique(return_counts=True)[1]
        varied = len(counts) >= min(len(finite) / 2, _ENOUGH_DISTINCT) and 4 * counts.max() <= 3 * len(finite)
        assert varied, f"{what}: {len(finite)} expected values take {len(counts)} forms, one {counts.max()} times"


def record(expected):
    """Keeps a sample of each floating-point tensor in it."""
    for leaf in pytree.tree_leaves(expected):
        if type(leaf) is torch.Tensor and leaf.is_floating_point() and leaf.dtype != torch.float4_e2m1fn_x2:
            values = leaf.detach().double().flatten()
            compared.append(values[:: len(values) // _SAMPLE | 1])
