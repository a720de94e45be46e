"""Other ways to spell a scaled matmul: with `out=`, and in torchao's linears for training."""

import pytest
import torch
from support.torchao_models import activations
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import scaledmm

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
FOURS, ONE = torch.full((16, 64), 4.0).to(E4M3), torch.tensor(1.0)
TWOS = torch.full((512,), 2.0).to(torch.float8_e8m0fnu)


class IntoOut(torch.nn.Module):
    """64 products of 4 by 4 are 1024, which FP8 does not hold. Scales of 2 make that 4096."""

    def forward(self, a, one, twos, for_older_op):
        outs = [torch.empty(16, 16, dtype=dtype) for dtype in (BF16, torch.float32, torch.float16, BF16)]
        torch._scaled_mm(a, a.t(), one, one, out=outs[0])
        torch.ops.aten._scaled_mm.out(a, a.t(), one, one, None, None, None, out=outs[1])
        torch._scaled_mm(input=a, mat2=a.t(), scale_a=for_older_op, scale_b=for_older_op, out=outs[2])
        torch._scaled_mm_v2(a, a.t(), [twos], [3], [1], [twos], [3], [1], None, BF16, out=outs[3])
        return outs


@pytest.mark.parametrize("route", ["emulate", "module", "program", "torch.compile"])
@pytest.mark.always("program")
def test_the_result_has_the_type_of_out(route):
    # PyTorch's own tracers take no block scales in the older op's `.out`.
    args = FOURS, ONE, TWOS, TWOS.clone() if route in ("emulate", "module") else ONE * 2
    if route == "emulate":
        with scaledmm.emulate():
            outs = IntoOut()(*args)
    elif route == "module":
        outs = scaledmm.compile(IntoOut(), args)(*args)
    elif route == "program":
        outs = scaledmm.compile(torch.export.export(IntoOut(), args))(*args)
    else:
        outs = torch.compile(IntoOut(), backend="scaledmm", fullgraph=True)(*args)
    assert [out.unique().tolist() for out in outs] == [[1024], [1024], [4096], [4096]]


def test_an_out_of_another_type_than_out_dtype_is_invalid_as_in_eager():
    class Mismatched(torch.nn.Module):
        def forward(self, a, one):
            return torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float16, out=torch.empty(16, 16, dtype=BF16))

    with pytest.raises(ValueError, match="out_dtype must match"):
        Mismatched()(FOURS, ONE)
    with scaledmm.emulate(), pytest.raises(scaledmm.InvalidProgramError, match=r"out is torch\.bfloat16"):
        Mismatched()(FOURS, ONE)
    with pytest.raises(scaledmm.InvalidProgramError):
        scaledmm.check(Mismatched(), (FOURS, ONE))


def test_linears_for_training_compile_for_inference():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(32, 16).bfloat16() for _ in range(2))
    for index, recipe in enumerate(["tensorwise", "rowwise"]):
        layers[index] = convert_to_float8_training(layers[index], config=Float8LinearConfig.from_recipe_name(recipe))
    layers.forward = lambda x: [layer(x) for layer in layers]
    model = scaledmm.compile(layers, (activations(8, 32),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for rows in 1, 40:
        x = activations(rows, 32, seed=rows)
        torch.testing.assert_close(model(x), layers(x))
