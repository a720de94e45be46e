"""`--emit tosa`: valid for Arm's validator, right in Arm's reference model, and accepted again by `compile`."""

import json

import numpy as np
import pytest
import torch
from support import torchao_models
from support.calls import E4M3, E5M2, FP4, FP8, RECIPES, Matmuls, assert_within_bound, draw
from support.tosa_tools import NUMPY, argument_types, run_reference_model, validate

import scaledmm
from scaledmm.cli.main import main

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SUCCESSOR = ("--tosa-op", "matmul_t")


@pytest.fixture
def emit(tmp_path):
    def emit(program, *flags, status=0):
        scaledmm.save_program(program, tmp_path / "model.pt2")
        output = tmp_path / "model.mlir"
        assert main(["compile", str(tmp_path / "model.pt2"), "--emit", "tosa", "-o", str(output), *flags]) == status
        if status == 0:
            validate(output.read_text())
        return output

    return emit


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def from_bytes(raw, call):
    return torch.from_numpy(raw).view(call.result).reshape(len(call.a), len(call.b))


def inspected(path, capsys):
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["calls"]


def ragged_calls():
    return [
        *(draw(recipe, 5, 131, 144, bias=BF16, result=F32) for recipe in RECIPES),
        draw("mxfp8", 33, 7, 40, a=E5M2, b=E4M3, swizzle=2, result=F16),
        draw("mxfp8", 3, 7, 64, a=FP8[2], swizzle=3),
        draw("rowwise", 3, 7, 33, a=FP8[3], b=E4M3, bias=F16),
        draw("tensorwise", 3, 7, 64, result=E4M3),
        draw("tensorwise", 3, 7, 64, result=F32, values="finite"),
    ]


@pytest.mark.parametrize("flags", [(), SUCCESSOR])
@pytest.mark.always("flags0")
def test_constants_are_converted(emit, flags):
    calls = ragged_calls()
    path = emit(Matmuls(calls, constant="ab").export(), *flags)
    assert path.read_text().count("scaledmm.seal") == len(calls)
    for raw, call in zip(run_reference_model(path.read_text(), [], len(calls)), calls, strict=True):
        assert_within_bound(from_bytes(raw, call), call)
    for got, call in zip(scaledmm.compile(path, threads=1)(), calls, strict=True):
        assert_within_bound(got, call)


def test_inputs_are_as_documented(emit, capsys):
    """The same seed draws the same logical scales in any layout."""
    sizes = 5, 8, 256
    calls = [draw(recipe, *sizes, result=F32) for recipe in RECIPES]
    path = emit(Matmuls(calls).export())
    text, tensors = path.read_text(), []
    for recipe in RECIPES:
        plain = draw(recipe, *sizes, swizzle=0)
        is_tiled = RECIPES[recipe].a == (5,)
        tensors += [plain.a, *([plain.scale_a[0][:2].t().repeat(5, 1)] if is_tiled else plain.scale_a)]
    arrays, shaped = [], []
    for tensor, (shape, element) in zip(tensors, argument_types(text), strict=True):
        shaped.append(tensor.reshape(*shape[:-1], -1))
        arrays.append(bits(shaped[-1]) if tensor.dtype == FP4 else bits(shaped[-1]).view(NUMPY[element]))
    assert "tensor<1x5x256xf4E2M1FN>, is inputs_12, CHANGED: A as [1, M, K], one FP4 value an element" in text
    assert (
        "tensor<1x5x8xf8E8M0FNU>, is inputs_13, CHANGED: the scales of A, as [1, M, blocks along K], unswizzled" in text
    )
    assert text.count('"tosa.matmul_t_block_scaled"') == 4
    for raw, call in zip(run_reference_model(text, arrays, len(calls)), calls, strict=True):
        assert_within_bound(from_bytes(raw, call), call)
    for got, call in zip(scaledmm.compile(path, threads=1)(*shaped), calls, strict=True):
        assert_within_bound(got, call)
    rows = inspected(path, capsys)
    assert [row["layer"] for row in rows] == [f"layers.{index}" for index in range(9)]
    assert [row["recipe"] for row in rows] == [
        *("TensorWise", "RowWise", "1x128", "1x128", "1x128", "MXFP8", "MXFP4", "NVFP4", "NVFP4 two-level")
    ]


@pytest.mark.parametrize("flags", [(), SUCCESSOR])
@pytest.mark.always("flags1")
def test_a_dynamic_m(emit, flags):
    calls = [draw(recipe, 5, 8, 64, swizzle=0, bias=F32) for recipe in ("rowwise", "mxfp4")]
    path = emit(Matmuls(calls).export(dynamic_m=True), *flags)
    assert ('"tosa.matmul_t"' in path.read_text()) == bool(flags)
    assert ("_block_scaled" in path.read_text()) != bool(flags)
    rowwise, mx = (call.with_rows(3) for call in calls)
    results = scaledmm.compile(path, threads=1)(rowwise.a, rowwise.scale_a[0], mx.a[None], mx.scale_a[0][None])
    for got, call in zip(results, (rowwise, mx), strict=True):
        assert_within_bound(got, call)


def test_computed_scales_are_gathered(emit):
    """The older op's 128 x 128 scales are padded on import, so they are no longer an input."""
    call = draw("1x128_128x128", 3, 130, 130, result=F32)
    module = Matmuls([call], constant="a", form="legacy")
    arrays = [bits(call.b).view(NUMPY["f8E4M3FN"]), call.scale_b[0].numpy()]
    (raw,) = run_reference_model(emit(module.export()).read_text(), arrays, 1)
    assert_within_bound(from_bytes(raw, call), call)


def test_an_edit_is_honoured(emit, capsys):
    call = draw("rowwise", 4, 8, 32, bias=F32, result=F32)
    path = emit(Matmuls([call]).export())
    path.write_text(path.read_text().replace('"tosa.add"', '"tosa.sub"'))
    (got,) = [scaledmm.compile(path, threads=1)(call.a, call.scale_a[0])]
    torch.testing.assert_close(got, call.run() - 2 * call.bias)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.always("True")
def test_an_mlp_equals_eager_when_it_is_read_back(emit, dynamic):
    program, x = torchao_models.exported_mlp("fp8_per_row", dynamic=dynamic), torchao_models.activations(32)
    expected, got = program.module()(x).float(), scaledmm.compile(emit(program), threads=1)(x).float()
    assert (got - expected).norm() < 0.004 * expected.norm()


def test_a_cast_to_e4m3_saturates(emit):
    class Cast(torch.nn.Module):
        def forward(self, x):
            return x.to(E4M3)

    x = torch.tensor([1000.0, -1.0])
    (raw,) = run_reference_model(emit(torch.export.export(Cast(), (x,))).read_text(), [x.numpy()], 1)
    assert raw.view(NUMPY["f8E4M3FN"]).astype(np.float32).tolist() == [448, -1]


def test_what_tosa_cannot_say_is_named(emit, capsys):
    class Sums(torch.nn.Module):
        def forward(self, x):
            return x.logcumsumexp(0).logcumsumexp(0)

    sums = torch.export.export(Sums(), (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    programs = {
        "layer 'layers.0'": Matmuls([draw("rowwise", 2, 2, 32, result=FP8[2])]).export(),
        "this call is empty": Matmuls([draw("rowwise", 2, 2, 0)]).export(),
        "aten.logcumsumexp has no TOSA here (along a dynamic axis)": sums,
    }
    for words, program in programs.items():
        assert not emit(program, status=3).exists()
        message = capsys.readouterr().err
        assert message.count(words) == 1 and "--matmuls-only" in message


def test_matmuls_only(emit, capsys):
    calls = [draw(recipe, 2, 3, 32, swizzle=0, seed=seed) for seed, recipe in enumerate(("mxfp4", "nvfp4", "mxfp4"))]
    path = emit(Matmuls(calls).export(), "--matmuls-only")
    assert "@matmul_0: MXFP4, for layers.0, layers.2\n" in path.read_text()
    assert [row["recipe"] for row in inspected(path, capsys)] == ["MXFP4", "NVFP4"]
    arguments = [x[None] for call in calls[:2] for x in (call.a, *call.scale_a, call.b, *call.scale_b)]
    for got, call in zip(scaledmm.compile(path, threads=1)(*arguments), calls[:2], strict=True):
        assert_within_bound(got[0], call)


def test_one_function_runs_in_the_reference_model(emit):
    call = draw("mxfp4", 2, 3, 32, swizzle=0, result=F32)
    path = emit(Matmuls([call]).export(), "--matmuls-only")
    scales = [bits(scale[0][None]).view(NUMPY["f8E8M0FNU"]) for scale in (call.scale_a, call.scale_b)]
    (raw,) = run_reference_model(path.read_text(), [bits(call.a[None]), scales[0], bits(call.b[None]), scales[1]], 1)
    assert_within_bound(from_bytes(raw, call), call)
    assert_within_bound(
        scaledmm.compile(path)(call.a[None], call.scale_a[0][None], call.b[None], call.scale_b[0][None])[0], call
    )
