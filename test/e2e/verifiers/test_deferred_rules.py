"""Rules that dynamic sizes leave open are checked on each call of the model."""

import pytest
import torch
from support.calls import Matmuls, draw
from support.specs import function, recorded, tensor

import scaledmm

E4M3 = "float8_e4m3fn"


def compiled(folder, spec):
    file = folder / "call.mlir"
    file.write_text(function(spec))
    return scaledmm.compile(file)


def ones(**shapes):
    return [
        torch.ones(shape).to(torch.float8_e4m3fn if name in "ab" else torch.float32) for name, shape in shapes.items()
    ]


FITTING = {"a": (4, 256), "b": (256, 8), "scale_a": (4, 2), "scale_b": (8, 2), "bias": (1, 8)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of this call, only the K of b and the M of the result are static."""
    unknown = tensor("float32", None, None)
    sizes = {"a": tensor(E4M3, None, None), "b": tensor(E4M3, 256, None), "result": tensor("bfloat16", 4, None)}
    spec = recorded("block_1x128_1x128", scale_a=[unknown], scale_b=[unknown], bias=unknown, **sizes)
    return compiled(tmp_path_factory.mktemp("dynamic"), spec)


def test_fitting_sizes_run(model):
    assert torch.equal(model(*ones(**FITTING)), torch.full((4, 8), 256 + 1).bfloat16())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_a": (3, 2)}, "a_scale has the wrong number of elements"),
        ({"scale_a": (2, 4)}, r"R9: scale_a must be \[M, ceil\(K / 128\)\] = \[M, 2\]"),
        ({"scale_b": (2, 8)}, "R9: scale_b must be"),
        ({"bias": (1, 4)}, "bias has the wrong number of elements"),
        ({"bias": (8, 1)}, r"R10: the bias must be \[N\] or \[1, N\]"),
        ({"a": (5, 256), "scale_a": (5, 2)}, r"R11: \[M, N\] must be \[4, \?\]"),
    ],
)
def test_a_misfit_is_bad_input_that_names_the_call(model, changes, message):
    with pytest.raises(scaledmm.InputError, match=rf"call\.mlir:\d+: {message}"):
        model(*ones(**FITTING | changes))


def test_another_k_is_bad_input(model):
    with pytest.raises(scaledmm.InputError, match="256"):
        model(*ones(**FITTING | {"a": (4, 128)}))


def test_the_type_of_an_unranked_result_is_inferred(tmp_path):
    model = compiled(tmp_path, recorded("tensorwise", result={"dtype": None, "shape": None}))
    result = model(*ones(a=(32, 64), b=(64, 48), scale_a=(), scale_b=()))
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, torch.full((32, 48), 64.0))


def test_a_dynamic_export_is_held_to_its_example_inputs():
    module = Matmuls([draw("mxfp8", 200, 16, 128)])
    a, scale = module.inputs()
    inputs, shapes = (a, scale[:512].clone()), torch.export.ShapesCollection()
    for given in inputs:
        shapes[given] = {0: torch.export.Dim.DYNAMIC}
    with pytest.raises(scaledmm.InvalidProgramError, match=r"R9: in the example inputs, scale_a is \[512\].* 1,024"):
        scaledmm.check(torch.export.export(module, inputs, dynamic_shapes=shapes))
