import pytest

from scaledmm.formats.dtypes import BF16, E2M1, E3M2, E4M3, E8M0, F32, MXINT8
from scaledmm.formats.operands import Operand, Scale
from scaledmm.ops.matmul import Matmul, recipe_name

MX, NV, HIGH_PRECISION = Scale(E8M0, 1, 32), Scale(E4M3, 1, 16), Operand(BF16)


@pytest.mark.parametrize(
    ("a", "b", "name"),
    [
        (HIGH_PRECISION, HIGH_PRECISION, "unquantised"),
        (HIGH_PRECISION, Operand(E2M1, MX), "MXFP4 weight-only"),
        (HIGH_PRECISION, Operand(E2M1, NV, global_scale=True), "NVFP4 weight-only"),
        (Operand(E4M3, Scale(F32, 1, None)), Operand(E4M3, Scale(F32, None, None)), "RowWise/TensorWise"),
        (Operand(E3M2, MX), Operand(E3M2, MX), "MXFP6"),
        (Operand(MXINT8, MX), Operand(MXINT8, MX), "MXINT8"),
    ],
)
def test_descriptions_that_no_pytorch_call_gives_have_names_too(a, b, name):
    assert recipe_name(Matmul(a, b, None, 8, 64, BF16)) == name
