"""Attention, convolutions, pooling, batched matmuls and norms, against eager in float64, with every access checked."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.cpu_kernels import compile_for, kernels_of
from support.expectations import assert_finite_and_distinct
from support.memory import sanitised
from torch.export import Dim

import scaledmm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
sdpa = F.scaled_dot_product_attention


def normal(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def left_padded(queries, keys, pad):
    """The first `pad` rows see no key at all."""
    return torch.ones(queries, keys).tril(keys - queries).bool() & (torch.arange(keys) >= pad + keys - queries)


def by_tokens(q, k, v, mask):
    """As transformers writes it."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return sdpa(q, k, v.contiguous(), mask.expand(-1, -1, q.shape[2], -1)).permute(0, 2, 1, 3)


class Cases(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, inputs):
        return [function(*given) for function, given in zip(self.functions, inputs, strict=True)]


def assert_equal_eager(model, cases):
    inputs = [given for _, given in cases]
    for index, (got, (function, given)) in enumerate(zip(model(inputs), cases, strict=True)):
        exact = function(*(x.double() if x.is_floating_point() else x for x in given)).double()
        assert_finite_and_distinct(exact)
        precision = max(torch.finfo(got.dtype).eps, 2e-6)
        size = exact.nan_to_num(0).square().mean().sqrt().item()
        assert got.dtype == function(*given).dtype
        torch.testing.assert_close(
            got.double(),
            exact,
            rtol=precision,
            atol=2 * precision * size,
            equal_nan=True,
            msg=lambda m, i=index: f"{i}: {m}",
        )


def compiled(isa, cases, dynamic=None):
    module, inputs = Cases([function for function, _ in cases]), [given for _, given in cases]
    with sanitised():
        model = compile_for(isa, torch.export.export(module, (inputs,), dynamic_shapes=dynamic and (dynamic,)))
    assert len(kernels_of(model)) == len(cases)
    return model


def attention_cases():
    spoiled = normal(4, 9, 8)
    spoiled[0, 3, 0] = math.nan
    return [
        (sdpa, tuple(normal(2, 3, 55, 32, dtype=BF16) for _ in "qkv")),
        (
            lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True),
            (normal(1, 4, 300, 20), normal(1, 2, 531, 20), normal(1, 2, 531, 7)),
        ),
        (
            sdpa,
            (
                normal(2, 7, 5, dtype=BF16),
                normal(1, 13, 5, dtype=BF16),
                normal(2, 13, 40, dtype=BF16),
                left_padded(7, 13, 2),
            ),
        ),
        (
            lambda *given: sdpa(*given, scale=-0.3),
            (
                normal(2, 1, 8, dtype=F16),
                normal(2, 300, 8, dtype=F16),
                normal(2, 300, 8, dtype=F16),
                9 * normal(2, 1, 300, dtype=F16),
            ),
        ),
        (sdpa, (normal(4, 9, 8), spoiled, normal(4, 9, 8), normal(9, 1))),
    ]


def other_cases():
    return [
        (lambda *given: F.conv2d(*given, padding=1), (normal(2, 31, 9, 13), normal(7, 31, 3, 3), normal(7))),
        (
            lambda *given: F.conv2d(*given, (2, 3), (4, 0), (3, 2), 2),
            (normal(2, 6, 11, 20, dtype=BF16), normal(4, 3, 2, 4, dtype=BF16), normal(4, dtype=BF16)),
        ),
        (lambda x, w: F.conv2d(x, w, stride=4), (normal(1, 3, 17, 16), normal(300, 3, 4, 4))),
        (
            lambda x, w: F.conv1d(x, w, stride=3, padding=2, groups=5),
            (normal(2, 5, 900, dtype=F16), normal(5, 1, 1, dtype=F16)),
        ),
        (
            lambda x, w: F.conv2d(x, w, None, (1, 5), 4),
            (normal(1, 3, 6, 70, dtype=BF16), normal(5, 3, 3, 11, dtype=BF16)),
        ),
        (
            lambda *given: F.conv2d(*given, 2, 3, groups=9),
            (normal(2, 9, 15, 9), normal(18, 1, 7, 5), normal(18)),
        ),
        (lambda x: F.max_pool2d(x, 3, 2, 1), (normal(2, 5, 21, 40).index_fill(3, torch.tensor([7]), math.nan) - 3,)),
        (torch.bmm, (normal(2, 5, 7, dtype=BF16), normal(2, 7, 40, dtype=BF16))),  # half of a last pair
        (torch.bmm, (normal(3, 200, 270, dtype=BF16), normal(3, 270, 19, dtype=BF16))),
        (torch.bmm, (normal(2, 203, 6, dtype=BF16), normal(2, 6, 555, dtype=BF16))),  # many panels to a workgroup
        (torch.matmul, (normal(2, 1, 1, 5), normal(3, 5, 33))),
        (
            lambda x, w, b: F.layer_norm(x, (37,), w, b),
            (normal(3, 7, 37, dtype=BF16) + 9, normal(37, dtype=BF16), normal(37, dtype=BF16)),
        ),
        (lambda x: F.layer_norm(x, (64,)), (normal(20, 64),)),
        (lambda x: x.softmax(-1), (normal(2, 8200).index_fill(1, torch.tensor([5]), -math.inf),)),
        (lambda x: x.softmax(-1), (normal(17, 5, dtype=BF16).index_fill(0, torch.tensor([3]), -math.inf),)),
    ]


@pytest.mark.parametrize("isa", ["avx2", "avx512-bf16 emulated", "avx512-bf16"])
def test_attention(isa):
    torch.manual_seed(0)
    cases = attention_cases()
    cases = cases if isa == "avx2" else [case for case in cases if case[1][0].dtype == BF16]
    model = compiled(isa, cases)
    assert_equal_eager(model, cases)
    assert all(kernel.endswith("f32" if isa == "avx2" else "bf16") for kernel in kernels_of(model))


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx512-bf16 emulated", "avx512-bf16"])
def test_convolutions_products_and_norms(isa):
    torch.manual_seed(0)
    cases = [case for case in other_cases() if "bf16" not in isa or case[1][0].dtype == BF16]
    assert_equal_eager(compiled(isa, cases), cases)


def test_dynamic_sizes():
    def cases(batch, queries, keys):
        heads = [normal(batch, rows, 2, 16) for rows in (queries, keys, keys)]
        return [
            (by_tokens, (*heads, normal(batch, 1, 1, keys) > -1)),
            (
                lambda x, w: F.conv2d(x, w, stride=(1, 2), padding=1),
                (normal(batch, 2, queries + 2, keys + 4), normal(3, 2, 3, 3)),
            ),
            (lambda x: F.max_pool2d(x, 2, 1), (normal(batch, 2, queries + 2, keys + 4),)),
            (torch.bmm, (normal(batch, queries, keys), normal(batch, keys, queries))),
            (lambda x: x.softmax(-1), (normal(batch, queries, keys),)),
        ]

    torch.manual_seed(0)
    example = cases(3, 5, 7)
    dynamic = [
        tuple(dict.fromkeys(axes, Dim.AUTO) for axes in case)
        for case in ([(0, 1)] * 3 + [(0, 3)], [(0, 2, 3), ()], [(0, 2, 3)], [(0, 1, 2)] * 2, [(0, 1, 2)])
    ]
    model = compiled("avx2", example, dynamic)
    for sizes in (2, 2, 3), (3, 50, 16), (2, 7, 291), (2, 300, 3), (2**16 + 2, 2, 2):  # a batch past 16 bits
        assert_equal_eager(model, cases(*sizes))


def test_verify_names_the_kernels_of_attention_and_convolutions():
    class Stem(torch.nn.Conv1d):
        def forward(self, x):
            heads = super().forward(x).unflatten(1, (2, 4)).transpose(2, 3)
            return sdpa(heads, heads, heads).transpose(1, 2).flatten(2)

    torch.manual_seed(0)
    report = scaledmm.verify(Stem(3, 8, 3), (normal(2, 3, 20),))
    assert report.ok, report
    assert [row.kind for row in report.rows if row.kernel.endswith(" f32")] == ["convolution", "attention"]
