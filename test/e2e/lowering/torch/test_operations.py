"""The operations around a matmul give eager's results, where IREE by itself would not."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.bits import Functions, assert_same_bits, compiled_and_eager, every_value

import scaledmm
from scaledmm.driver import passes

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
NARROW = (E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, E8M0)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.0, 0.3])


def check(subtests, functions, *args):
    got, expected = compiled_and_eager(functions, *args)
    for name in functions:
        with subtests.test(name):
            assert_same_bits(got[name], expected[name])


def test_casts_from_float32(subtests):
    upper = every_value(torch.bfloat16).float().view(torch.int32)
    x = (upper[:, None] + torch.tensor([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(torch.float32)
    types = (*NARROW, torch.bfloat16, torch.float16, torch.bool)
    casts = {str(dtype): functools.partial(torch.Tensor.to, dtype=dtype) for dtype in types}
    trips = {f"through {dtype}": lambda x, dtype=dtype: x.to(dtype).float() for dtype in types}
    check(subtests, casts | trips, x)


def test_narrow_floats(subtests):
    functions = {f"decode {dtype}": lambda x, dtype=dtype: x.view(dtype).float() for dtype in NARROW} | {
        "to another": lambda x: x.view(E5M2).to(E4M3),
        "to bfloat16": lambda x: x.view(E8M0).bfloat16(),
        "from integers": lambda x: x.to(E4M3),
        "moved": lambda x: torch.cat([x.view(E4M3).t()[1::2], x.view(E4M3)]).flatten(),
        "compared": lambda x: x.view(E4M3) == x.view(E4M3).t(),
        "isnan": lambda x: x.view(E5M2).isnan(),
        "chosen": lambda x: torch.where(x > 99, x.view(E4M3), torch.full_like(x, 1.5, dtype=E4M3)),
        "padded": lambda x: F.pad(x.view(E4M3), (1, 2), value=2.0),
        "padded with zeros": lambda x: F.pad(x.view(E5M2), (1, 2)),
        "fp4": lambda x: x.view(torch.float4_e2m1fn_x2)[2:5].reshape(4, -1),
    }
    check(subtests, functions, every_value(torch.uint8).reshape(16, 16))


def test_views_as_another_type(subtests):
    functions = {
        "0-d": lambda x: x[3, 1].view(torch.float32),
        "as bytes": lambda x: x.view(torch.uint8),
        "as halves": lambda x: x.view(torch.bfloat16),
        "as int64": lambda x: x.view(torch.int64),
        "from bytes": lambda x: x.to(torch.uint8).view(torch.float16),
        "signed": lambda x: x.to(torch.uint8).view(torch.int8).float(),
    }
    generator = torch.Generator().manual_seed(0)
    check(subtests, functions, torch.randint(-(2**31), 2**31, (5, 8), dtype=torch.int32, generator=generator))


def test_unsigned_bytes(subtests):
    functions = {
        "== 255": lambda x, y: x == 255,
        "!= 200": lambda x, y: x != 200,
        "> 127": lambda x, y: x > 127,
        "<= 130.5": lambda x, y: x <= 130.5,
        "== -1": lambda x, y: x == -1,
        "<": lambda x, y: x < y,
        "beside int8": lambda x, y: x >= y.view(torch.int8),
        "+": lambda x, y: x + y + 200,
        "/": lambda x, y: x / (y | 1),
        "//": lambda x, y: x // (y | 1),
        "%": lambda x, y: x % 201,
        "maximum": torch.maximum,
        "clamp": lambda x, y: x.clamp(100, 200),
        "amax": lambda x, y: (x ^ y)[:, :100].amax(1),
        "argmin": lambda x, y: (x ^ y).argmin(1),
        "sum": lambda x, y: x.sum(),
        "abs": lambda x, y: x.abs(),
        "not": lambda x, y: ~x,
        "int64": lambda x, y: x.long(),
        "from floats": lambda x, y: (x * 0.9).to(torch.uint8),
        ">>": lambda x, y: x >> y,
        "<<": lambda x, y: x << 3,
        "where": lambda x, y: torch.where(x > y, 254, x),
    }
    values = every_value(torch.uint8)
    check(subtests, functions, values[:, None].clone(), values)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64], ids=str)
def test_bitwise_operations(subtests, dtype):
    functions = {
        "^": lambda x, n: x ^ n,
        "^ scalar": lambda x, n: x ^ 0x55,
        "| scalar": lambda x, n: x | 6,
        "^ of booleans": lambda x, n: (x > 0) ^ (n > 3),
        ">>": lambda x, n: x >> n,
        "<<": lambda x, n: x << n,
        ">> scalar": lambda x, n: torch.bitwise_right_shift(x, 3),
        "<< scalar": lambda x, n: torch.bitwise_left_shift(x, 9),
        "**": lambda x, n: (x + 1) ** n,
        "square": lambda x, n: x**2,
        "scalar <<": lambda x, n: torch.bitwise_left_shift(1, n),
    }
    x = torch.tensor([[-32768], [-77], [0], [12345]], dtype=dtype)
    check(subtests, functions, x, torch.arange(-1, 70).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_16_bit_operation_rounds_once(subtests, dtype):
    functions = {
        "a chain": lambda x, y: (x * y + x) / y - x,
        "+ scalar": lambda x, y: x + 0.3001,
        "scalar -": lambda x, y: 0.3001 - x,
        "* scalar": lambda x, y: x * 0.3001,
        "/ scalar": lambda x, y: x / 0.3001,
        "* 0-d": lambda x, y: x * (y[0, 0].float() / 3),
        "> scalar": lambda x, y: x > 0.3001,
        "promoted": lambda x, y: x * y + x.float(),
        "sum": lambda x, y: (x * 8).round().sum(1),
        "cumsum": lambda x, y: (x * 8).round().abs().cumsum(1),
        "sqrt": lambda x, y: x.abs().sqrt() * y,
        "square": lambda x, y: x**2 - y,
        "relu": lambda x, y: (x - y).relu(),
        "cat": lambda x, y: torch.cat([x, y.float()]),
        "linear": lambda x, y: F.linear(x[:3, :128].round(), y[:128, :128].round(), y[0, :128]),
    }
    generator = torch.Generator().manual_seed(0)
    check(subtests, functions, *(torch.randn(2, 128, 256, generator=generator).to(dtype)))


def test_composite_bfloat16_operations_round_only_at_the_end():
    functions = {
        "silu": F.silu,
        "gelu": lambda x: F.gelu(x.abs()),
        "softmax": lambda x: x.softmax(1),
        "layer_norm": lambda x: F.layer_norm(x, [512]),
        "mean": lambda x: x.abs().mean(1),
    }
    x = torch.randn(16, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    got, _ = compiled_and_eager(functions, x)
    for name, function in functions.items():
        assert (got[name] != function(x.double()).bfloat16()).float().mean() < 0.005, name


def test_special_values(subtests):
    functions = {
        "clamp": lambda x, y: x.clamp(-1, 0.5),
        "clamp by tensors": lambda x, y: x.clamp(max=y) + 1,
        "clamp_min": lambda x, y: x.clamp_min(0.5),
        "maximum": lambda x, y: torch.maximum(x, y) + 1,
        "minimum": lambda x, y: torch.minimum(x, y) + 1,
        "hardtanh": lambda x, y: F.hardtanh(x),
        "relu": lambda x, y: x.relu() + 1,
        "relu6": lambda x, y: F.relu6(x) + 1,
        "amax": lambda x, y: (x + y)[:, 1:].amax(1) + 1,
        "amax of some": lambda x, y: (x * y)[:, 1:].amax(1) + 1,
        "min": lambda x, y: y.min(),
        "max of -inf": lambda x, y: y[2:3].expand(4).max(),
        "argmax": lambda x, y: (x * y)[:, 1:].argmax(1),
        "argmin": lambda x, y: (x * y)[:, 1:].argmin(1),
        "sign": lambda x, y: x.sign(),
        "==": lambda x, y: x == y,
        "!=": lambda x, y: x != y,
        "<": lambda x, y: x < y,
        ">=": lambda x, y: x >= y,
        "> scalar": lambda x, y: x > 0,
        "<= scalar": lambda x, y: x <= 0,
        "isinf": lambda x, y: x.isinf(),
        "isfinite": lambda x, y: x.isfinite(),
        "nan_to_num": lambda x, y: x.nan_to_num(),
        "logical_not": lambda x, y: x.logical_not(),
        "exp2": lambda x, y: x[:7].exp2(),
        "log2": lambda x, y: x[:7].log2(),
        "pow": lambda x, y: x[:7] ** y[:7],
        **{f"** {n}": lambda x, y, n=n: x[:7] ** n for n in (3, 5, -2, -3, 0.5, -0.5, 2.5, 0)},
        "max with its index": lambda x, y: torch.stack([*(x - y)[:, 1:].max(1)]) + 1,
        "exp": lambda x, y: x[:5].exp(),
        "log": lambda x, y: x[:7].log(),
        "tanh": lambda x, y: x[:4].tanh(),
        "sigmoid": lambda x, y: x[:5].sigmoid(),
        "rsqrt": lambda x, y: x[:7].rsqrt(),
        "round": lambda x, y: (x * 2.5).round() + 1,
        "copysign": torch.copysign,
        "signbit": lambda x, y: x.signbit(),
    }
    check(subtests, functions, SPECIAL[:, None].clone(), SPECIAL)


def test_powers_of_two_are_exact(subtests):
    functions = {
        "exp2": lambda n, x: n.exp2(),
        "2 **": lambda n, x: 2**n,
        "pow of tensors": lambda n, x: torch.full_like(n, 2).pow(n.to(torch.int16)),
        "ldexp": lambda n, x: torch.ldexp(torch.full_like(n[60:200], 1.3), n[60:200].int()),
        "floor of log2": lambda n, x: x.log2().floor(),
        "ceil of log2": lambda n, x: x.log2().ceil() + 0.5,
    }
    check(subtests, functions, torch.arange(-155.0, 135), every_value(torch.bfloat16).float())


def test_a_quantiser_written_by_hand_keeps_subnormals(subtests):
    def scale(x):
        return x.abs().max(1, keepdim=True).values / 448

    functions = {
        "ratio": lambda x, y: (x / scale(x)).to(E4M3),
        "reciprocal": lambda x, y: (x * (448 / x.abs().amax(1, keepdim=True).clamp(min=1e-38))).to(E4M3),
        "asymmetric": lambda x, y: ((x - x.amin(1, keepdim=True)) / scale(x)).to(E5M2),
        "sum": lambda x, y: (x + y).view(torch.int32),
        "product": lambda x, y: (x * y).view(torch.int32),
        "quotient": lambda x, y: (x / y).view(torch.int32),
    }
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-145, 20, (2, 4096, 1), generator=generator).float()
    x, y = torch.randn(2, 4096, 32, generator=generator) * exponents.exp2()
    check(subtests, functions, x, y.masked_fill(y == 0, 1))


def test_division_is_not_a_product_with_the_reciprocal(subtests):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    check(subtests, {"scalar": lambda x: x / 448, "row": lambda x: x / x[:, :1]}, x)


def test_large_angles_and_log10():
    x = torch.arange(1.0, 131072, 7)
    got, expected = compiled_and_eager({"sin": torch.sin, "cos": torch.cos, "log10": torch.log10}, x)
    torch.testing.assert_close(got, expected, rtol=2e-7, atol=1e-6)


def test_dynamic_sizes_as_operands():
    model = Functions({"scaled": lambda x: x * x.shape[0] + x[:1], "shifted": lambda x: x.to(torch.int8) << x.shape[0]})
    x = torch.arange(12.0).reshape(4, 3).bfloat16()
    compiled = scaledmm.compile(model, (x,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    for rows in 1, 3:
        torch.testing.assert_close(compiled(x[:rows]), model(x[:rows]), rtol=0, atol=0)


def test_iree_still_needs_these_rewrites(subtests, monkeypatch):
    """When one of these fails, IREE has been mended and its rewrite can go."""
    monkeypatch.setitem(passes.STAGES, "bytes", [each for each in passes.STAGES["bytes"] if each.name != "legalise"])
    monkeypatch.setattr("scaledmm.driver.iree_compile.keep_subnormals", lambda executables, target: executables)
    functions = {
        "to E4M3": lambda x, n: (x * 0.015).to(E4M3).float(),
        "bfloat16": lambda x, n: n.bfloat16() * 0.3001,
        "unsigned": lambda x, n: n == 255,
        "exp2": lambda x, n: n[:100].float().exp2(),
        "subnormals": lambda x, n: x * 1e-39,
        "clamp": lambda x, n: x.clamp(-1, 1),
        "argmax": lambda x, n: x.roll(-1).argmax(),
        "pow": lambda x, n: x[:7] ** x[:7].roll(2),
    }
    got, expected = compiled_and_eager(functions, SPECIAL, every_value(torch.uint8))
    for name in functions:
        with subtests.test(name), pytest.raises(AssertionError, match="differ"):
            assert_same_bits(got[name], expected[name])


@pytest.mark.edge_values
def test_assignment_under_a_mask():
    def assign(x):
        y = x.clone()
        y[x[:, 0] > 2] = 7.0
        y[:, x[0] < 1] = x[1, 1]
        return y

    model, x = Functions({"y": assign}), torch.arange(12.0).reshape(4, 3)
    compiled = scaledmm.compile(model, (x,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    for given in x, -x[:3]:
        assert_same_bits(compiled(given)["y"], assign(given))


@pytest.mark.parametrize("function", [lambda x: x.index_put((x > 1,), x[:2]), lambda x: x[x > 1].sum()])
def test_a_mask_that_sets_a_size_is_refused(function):
    model = Functions({"y": function})
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"use torch\.where"):
        scaledmm.compile(model, (torch.arange(4.0),))


def test_arithmetic_on_fp4_is_refused():
    model = Functions({"wide": lambda x: x.view(torch.float4_e2m1fn_x2).float()})
    cause = "cannot compute on " if torch.__version__ < "2.15" else r"Casting from torch\."  # tracing refuses it first
    with pytest.raises(scaledmm.UnsupportedProgramError, match=rf"\.py:\d+.*{cause}float4_e2m1fn_x2"):
        scaledmm.compile(model, (torch.zeros(4, dtype=torch.uint8),))
