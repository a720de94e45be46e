import numpy as np
import pytest

from scaledmm import InputError
from scaledmm.formats import dtypes
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.literals import LiteralReader


def read(literal, dtype, resources=""):
    with within(new_context()):
        module = mlir.Module.parse(f'"test.holder"() {{value = {literal}}} : () -> ()\n{resources}')
        return LiteralReader(module).read(module.body.operations[0].attributes["value"], dtype)


@pytest.mark.parametrize(
    ("literal", "dtype", "expected"),
    [
        ("dense<[[1.0, -448.0], [0x7F, -0.0]]> : tensor<2x2xf8E4M3FN>", dtypes.E4M3, [[0x38, 0xFE], [0x7F, 0x80]]),
        ("dense<[0x00, 1.0, 0xFE, 0xFF]> : tensor<4xf8E8M0FNU>", dtypes.E8M0, [0, 127, 254, 255]),
        ("dense<[0.5, -6.0]> : tensor<2xf4E2M1FN>", dtypes.E2M1, [1, 15]),
        ("dense<1.5> : tensor<3xbf16>", dtypes.BF16, [0x3FC0] * 3),
        ("dense<0.1> : tensor<f32>", dtypes.F32, np.float32(0.1)),
        ("dense<[200, 3]> : tensor<2xui8>", dtypes.U8, [200, 3]),
        ("dense<[true, false]> : tensor<2xi1>", dtypes.BOOL, [True, False]),
        (f"dense<{list(range(-60, 60))}> : tensor<120xsi16>", dtypes.I16, list(range(-60, 60))),
    ],
)
def test_a_literal_gives_its_bits(literal, dtype, expected):
    np.testing.assert_array_equal(read(literal, dtype), np.array(expected, dtype.numpy), strict=True)


def test_a_resource_gives_its_bits():
    resources = '{-# dialect_resources: {builtin: {w: "0x01000000387F"}} #-}'
    assert read("dense_resource<w> : tensor<2xf8E4M3FN>", dtypes.E4M3, resources).tolist() == [0x38, 0x7F]


def test_an_elided_resource_is_refused():
    with pytest.raises(InputError, match="has no data"):
        read("dense_resource<__elided__> : tensor<2xf32>", dtypes.F32)
