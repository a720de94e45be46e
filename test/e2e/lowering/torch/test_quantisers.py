"""Every bfloat16 value is quantised to eager's bytes: by torchao's own graphs, and by each row of the table."""

import functools

import pytest
import torch
from support.bits import Functions, assert_same_bits, compiled_and_eager, every_value
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

import scaledmm
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.quantisers import quantise

E4M3, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
WIDTH = 256
CALIBRATIONS = (0.0123, 1.0, 1e-36, 1e35)


def _mx(x, g, dtype, mode):
    scales, elements = to_mx(x, dtype, 32, ScaleCalculationMode[mode.upper()])
    return elements.view(dtype), scales


def _nv(x, g):
    scales, elements = nvfp4_quantize(x, 16, g)
    return elements.view(FP4), scales


def _fp8(x, g, granularity, dtype=E4M3):
    quantised = Float8Tensor.from_hp(x, dtype, granularity)
    return quantised.qdata, quantised.scale


TORCHAO = {
    "torchao.fp8_tensor": functools.partial(_fp8, granularity=PerTensor()),
    "torchao.fp8_row": functools.partial(_fp8, granularity=PerRow()),
    "torchao.fp8_block": functools.partial(_fp8, granularity=PerBlock([1, 128])),
    "torchao.fp8_e5m2_row": functools.partial(_fp8, granularity=PerRow(), dtype=E5M2),
    "torchao.fp8_e4m3fnuz_row": functools.partial(_fp8, granularity=PerRow(), dtype=torch.float8_e4m3fnuz),
    "torchao.mxfp8_e5m2_floor": functools.partial(_mx, dtype=E5M2, mode="floor"),
    "torchao.nvfp4": _nv,
    "torchao.nvfp4_one_level": lambda x, g: _nv(x, None),
    **{
        f"torchao.{name}_{mode}": functools.partial(_mx, dtype=dtype, mode=mode)
        for name, dtype in (("mxfp8", E4M3), ("mxfp4", FP4))
        for mode in ("floor", "ceil", "even", "rceil")
    },
}
UNFUSED = [name for name in TORCHAO if "e5m2" not in name and name not in ("torchao.mxfp4_even", "torchao.mxfp4_ceil")]


def _rows(largest, generator):
    """A row for each of `largest`: that value, and others from there down to 2^-20 of it."""
    fractions = torch.rand(len(largest), WIDTH, generator=generator) * 2 - 1
    fractions *= torch.exp2(-torch.randint(20, fractions.shape, generator=generator) * (fractions < 0))
    fractions[:, ::16] = 1
    return (largest[:, None].double() * fractions).to(largest.dtype)


@functools.cache
def inputs(dtype):
    """Matrices in which each value is an element beside its neighbours, beside strangers, and a block's largest."""
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.float32:  # powers of two times the elements' largest values, and the floats beside them
        edges = torch.exp2(torch.arange(-149.0, 120))[:, None] * torch.tensor([1, 1.5, 1.75, 1.9375])
        values = (edges.view(torch.int32).reshape(-1, 1) + torch.arange(-2, 62, dtype=torch.int32)).view(dtype)
        values = values.flatten()
    else:
        values = every_value(dtype)
    shuffled = values[torch.randperm(len(values), generator=generator)]
    blocks = _rows(values[:: 1 if dtype == torch.float32 else 2], generator)[:, :32]
    moderate = _rows(shuffled[:2048], generator)
    tiny = (torch.randn(64, WIDTH, generator=generator) * torch.finfo(dtype).tiny).to(dtype)
    ordinary = torch.randn(64, WIDTH, generator=generator).to(dtype)
    return [torch.cat([part.reshape(-1, WIDTH) for part in (values, shuffled, blocks, moderate)]), tiny, ordinary]


def cases(dtype):
    large, tiny, ordinary = inputs(dtype)
    finite = large[:512].nan_to_num(0, 1, -1)  # one NaN spoils all of a tensor that has one scale
    pairs = zip((large, ordinary, tiny, large, finite), (*CALIBRATIONS, CALIBRATIONS[0]), strict=True)
    return [(x, torch.tensor(g)) for x, g in pairs]


def assert_same_bytes(got, expected):
    """FP4 and FP6 have no NaN: the code for one comes from its payload, under a scale that is NaN anyway."""
    (elements, scales), ignored = expected, None
    if elements.dtype in (FP4, torch.uint8):
        whole_block = 16 if scales.dtype == torch.float8_e8m0fnu else 8
        block_bytes = whole_block if elements.dtype == FP4 else elements.shape[1] // scales.shape[1]
        ignored = scales.float().isnan().repeat_interleave(block_bytes, 1)[:, : elements.shape[1]]
    assert_same_bits(got[1], scales)
    assert_same_bits(got[0], elements, ignored)


def by_rule(name):
    return lambda x, g: quantise(x, name, g if RULES[name].calibrated else None)


def run_compiled(functions, dtype):
    x, g = cases(dtype)[1]
    program = torch.export.export(Functions(functions), (x, g), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC}, None),))
    model = scaledmm.compile(program, kernels="portable", threads=1)
    return [(case, model(*case)) for case in cases(dtype)]


@functools.cache
def compiled_torchao():
    return run_compiled({name: TORCHAO[name] for name in UNFUSED}, torch.bfloat16)


@functools.cache
def compiled_rules(dtype):
    names = [name for name in RULES if name in TORCHAO or not name.startswith("torchao")]
    chosen = names if dtype == torch.bfloat16 else ["torchao.fp8_row", "torchao.mxfp4_rceil", "torchao.nvfp4"]
    return run_compiled({name: by_rule(name) for name in chosen}, dtype)


@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.exhaustive
def test_torchao_graphs_compiled_op_by_op(name):
    for case, results in compiled_torchao():
        assert_same_bytes(results[name], TORCHAO[name](*case))


@pytest.mark.parametrize("name", TORCHAO)
def test_the_eager_op_is_torchao(name):
    for case in cases(torch.bfloat16):
        assert_same_bytes(by_rule(name)(*case), TORCHAO[name](*case))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.always("bfloat16")
def test_the_compiled_op(dtype, subtests):
    for case, results in compiled_rules(dtype):
        for name, got in results.items():
            with subtests.test(name, calibration=case[1].item()):
                assert_same_bytes(got, TORCHAO.get(name, by_rule(name))(*case))


def test_a_partial_last_block_of_float16():
    x = every_value(torch.float16)[: 327 * 200].reshape(327, 200)
    names = ["torchao.fp8_block", "compressed-tensors.mxfp4"]
    got, expected = compiled_and_eager({name: functools.partial(by_rule(name), g=None) for name in names}, x)
    assert [expected[name][1].shape[1] for name in names] == [2, 7]
    for name in names:
        assert_same_bytes(got[name], expected[name])
