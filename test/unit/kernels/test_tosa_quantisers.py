"""Each quantiser's TOSA, run in Arm's reference model, gives exactly the values of the eager rule."""

import pytest
import torch

from scaledmm.exporter import reference_model, validation
from scaledmm.formats import dtypes
from scaledmm.formats.operands import Quantiser
from scaledmm.formats.recipes import MX_SCALE
from scaledmm.formats.rules import RULES, TOSA_RULES
from scaledmm.ir import control, tosa
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.program import Program
from scaledmm.ir.types import tensor
from scaledmm.kernels.tosa import quantisers
from scaledmm.reference import floats
from scaledmm.reference.quantisers import quantise

WIDTH = 128
CALIBRATION = 0.0123
_BY_METHOD = {(rule.method, rule.calibrated): rule.name for rule in RULES.values() if "e5m2" not in rule.name}
NAMES = [
    *_BY_METHOD.values(),
    "transformers.fp8_block",
    *(rule.name for rule in TOSA_RULES.values() if rule.name not in _BY_METHOD.values()),
    "torchao.fp8_e5m2_row",
    "torchao.mxfp8_rceil",
    "torchao.mxfp8_e5m2_even",
]


def activations():
    """Blocks led by values just beside the rules' thresholds, and bfloat16 ones, among which ties are common."""
    torch.manual_seed(0)
    powers = torch.tensor([-100.0, -41, -40, -9, 0, 1, 8, 40, 41, 125]).exp2()
    edges = (powers[:, None] * torch.tensor([1, 1.5, 1.75, 1.8125, 1.875, 1.9375, 255 / 128])).view(torch.int32)
    largest = (edges.reshape(-1, 1) + torch.tensor([-1, 0, 1, 40], dtype=torch.int32)).view(torch.float32).flatten()
    fractions = (torch.rand(len(largest), 32) * 2 - 1) * torch.randint(-12, 4, (len(largest), 32)).clamp(max=0).exp2()
    fractions[:, ::16] = 1
    blocks, ordinary = (largest[:, None] * fractions).reshape(-1, WIDTH), torch.randn(96, WIDTH).bfloat16()
    return torch.cat([blocks, ordinary, torch.zeros(1, WIDTH)])


def in_tosa(name, x, successor):
    """The elements and the scales in float32, or for MX their products."""
    rule, source = RULES[name], dtypes.BY_NAME[dtypes.name_of(x.dtype)]

    def compute(x):
        calibration = tosa.const(CALIBRATION, tensor((1, 1, 1), dtypes.F32)) if rule.calibrated else None
        made = quantisers.quantise(
            Quantiser(name, source, rule.calibrated), tosa.cast(x, source), calibration, successor
        )
        if rule.scale == MX_SCALE and not successor:
            return [tosa.cast_from_block_scaled(*made)]
        return [tosa.cast(value, dtypes.F32) for value in made]

    with within(new_context()):
        program = Program(mlir.Module.create())
        with mlir.InsertionPoint(program.module.body):
            control.function("main", [tensor((1, *x.shape), dtypes.F32)], compute, public=True)
        validation.attach_target_and_validate(program)
        text = program.text(generic=True)
    results = reference_model.run(text, [x.float()[None].numpy()], 1 if rule.scale == MX_SCALE else 2)
    return [torch.from_numpy(raw).view(torch.float32) for raw in results]


def assert_as_eager(name, x, successor=False):
    rule = RULES[name]
    elements, scales = quantise(x, rule, torch.tensor([CALIBRATION]) if rule.calibrated else None)
    elements, scales = floats.widen(elements, rule.element.name), floats.widen(scales)
    wanted = [elements * scales.repeat_interleave(32, 1)] if rule.scale == MX_SCALE else [elements, scales]
    for got, expected in zip(in_tosa(name, x, successor), wanted, strict=True):
        torch.testing.assert_close(got.reshape(expected.shape), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_method(name):
    assert_as_eager(name, activations().bfloat16() if name.startswith("torchao.fp8") else activations())


def test_tosas_own_rule_takes_bfloat16_as_it_is():
    assert_as_eager("tosa.mxint8", activations().bfloat16())


def test_mxint8_fits_subnormals_under_the_least_scale():
    largest = torch.tensor([0x7F0000, 0x7F7FFF, 0x7F8000, 0x800000], dtype=torch.int32).view(torch.float32)
    assert_as_eager("tosa.mxint8", largest[:, None] * torch.linspace(-1, 1, WIDTH))


def test_as_a_block_scaled_type():
    assert_as_eager("torchao.mxfp4_rceil", activations(), successor=True)


def test_one_scale_for_a_float16_tensor():
    assert_as_eager("torchao.fp8_tensor", activations()[-50:].half())


@pytest.mark.edge_values
@pytest.mark.parametrize(
    "name", ["torchao.mxfp4_ceil", "transformers.fp8_block", "compressed-tensors.nvfp4", "modelopt.nvfp4"]
)
def test_a_huge_block_keeps_its_values_and_a_nan_is_not_lost(name):
    x = torch.linspace(-1.3, 1.3, 32).repeat(2, WIDTH // 32) * 2.0**127
    assert_as_eager(name, x)
    x[1, 0] = torch.nan
    assert in_tosa(name, x, successor=False)[-1].isnan().any()
