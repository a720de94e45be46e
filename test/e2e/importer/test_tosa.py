"""TOSA that other tools wrote, against Arm's reference model where that runs it, and NumPy elsewhere."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.tosa_graphs import BLOCK, E8M0, FP4, MXINT8, Graph, packed, raw
from support.tosa_tools import NUMPY, run_reference_model, validate

import scaledmm
from scaledmm.cli.main import main

ELEMENTS = (FP4, "f6E2M3FN", "f6E3M2FN", "f8E4M3FN", "f8E5M2", MXINT8)


def assert_close(got, expected):
    exact, magnitude = expected
    assert got.shape == exact.shape
    assert (abs(got - exact) <= 2**-18 * magnitude).all()


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_element_types_batches_and_constants(tmp_path, kernels):
    graph = Graph()
    batches = [(1, 1, True), (3, 1, False), (2, 2, True), (3, 3, False), (2, 1, True), (2, 2, True)]
    expected = [
        graph.matmul(graph.operand(element, count, 3), graph.operand(element, b_count, 5, constant))
        for element, (count, b_count, constant) in zip(ELEMENTS, batches, strict=True)
    ]
    for got, theirs, exact in zip(graph.run(tmp_path, kernels=kernels), graph.reference(), expected, strict=True):
        assert_close(got, exact)
        assert_close(theirs.view(np.float32).reshape(got.shape), exact)


def test_dynamic_batches_and_rows(tmp_path):
    graph = Graph()
    expected = [
        graph.matmul(graph.operand(FP4, 3, 2, dynamic=(0, 1)), graph.operand(FP4, 1, 5, constant=True)),
        graph.matmul(graph.operand(FP4, 3, 2, dynamic=(0, 1)), graph.operand(FP4, 3, 5, dynamic=(0,))),
        graph.matmul(graph.operand(FP4, 3, 2, dynamic=(0, 1)), graph.operand(FP4, 1, 5, dynamic=(0,))),
    ]
    model, arrays = graph.compile(tmp_path), [array.view(np.uint8) for array in graph.arrays]
    for got, exact in zip(model(*arrays), expected, strict=True):
        assert_close(got, exact)
    with pytest.raises(scaledmm.InputError, match="sizes of the operands"):
        model(arrays[0], arrays[1].reshape(2, 3, 2), *arrays[2:])
    with pytest.raises(scaledmm.InputError, match="one batch, or as many as A"):
        model(*arrays[:4], arrays[4][:2], arrays[5][:2], *arrays[6:])


def test_block_scaled_casts(tmp_path):
    graph = Graph()
    x = (graph.rng.normal(size=(40, 64)) * 2.0 ** graph.rng.integers(-60, 60, (40, 1))).astype(np.float32)
    x[:8] = graph.rng.integers(-127, 128, (8, 64)) / 8  # ties, and values that saturate
    x[8, :32] = 0
    x[12:19, :32] = np.float32([1.75, 1.8125, 1.8126, 1.875, 1.9375, 255 / 128, -1.99])[
        :, None
    ]  # near a change of scale
    x[9, 3], x[10, 3], x[11, 40] = np.nan, np.inf, 3e38
    value = graph.input("f32", x)
    for element in ELEMENTS:
        planes = graph.op("cast_to_block_scaled", [value], [((40, 64), element), ((40, 2), E8M0)], BLOCK)
        graph.results += [planes[1], graph.op("cast_from_block_scaled", planes, [((40, 64), "f32")], BLOCK)]
    for got, theirs, result in zip(graph.run(tmp_path), graph.reference(), graph.results, strict=True):
        kind = np.float32 if result[2] == "f32" else np.uint8
        np.testing.assert_array_equal(
            raw(got).view(kind).reshape(result[1]), theirs.view(kind).reshape(result[1]), err_msg=str(result)
        )


def test_ordinary_ops_around_narrow_types(tmp_path):
    graph = Graph()
    x = graph.input("f32", np.float32([[0.0147, -465, 464, 1000], [np.nan, 0.3, -0.0, 17]]))
    eight = graph.op("cast", [x], [((2, 4), "f8E4M3FN")])
    eight = graph.op("transpose", [eight], [((4, 2), "f8E4M3FN")], "perms = array<i32: 1, 0>")
    zero = graph.const("f8E4M3FN", np.ones(1, NUMPY["f8E4M3FN"]))
    eight = graph.op("pad", [eight, graph.shape((0, 1, 0, 2)), zero], [((5, 4), "f8E4M3FN")])
    half = graph.op("cast", [eight], [((5, 4), "bf16")])
    for name in "add", "sub":
        half = graph.op(name, [half, graph.const("bf16", graph.draw("bf16", (5, 4)))], [((5, 4), "bf16")])
    lows = graph.input("f32", np.float32([[-np.inf, -np.inf], [1, np.nan], [1, 2]]))
    graph.results = [
        graph.op("cast", [half], [((5, 4), "f32")]),
        graph.op("reduce_max", [lows], [((3, 1), "f32")], "axis = 1 : i32"),
    ]
    for got, theirs in zip(graph.run(tmp_path), graph.reference(), strict=True):
        np.testing.assert_array_equal(got.ravel(), theirs.view(np.float32))


def test_the_successor_op_with_casts_and_mixed_operands(tmp_path):
    graph = Graph()
    fp4, fp8 = (f"!tosa.block_scaled<BLOCK_SHAPE_32:{E8M0}:{element}>" for element in (FP4, "f8E4M3FN"))
    x, w = graph.draw(FP4, (6, 64)).astype(np.float32), graph.draw("f8E4M3FN", (1, 5, 64)).astype(np.float32)
    x[:, ::32], w[..., ::32] = 4, 256  # so that both casts are exact
    a = graph.op("cast", [graph.input("f32", x * 8)], [((6, 64), fp4)])
    a = graph.op("reshape", [a, graph.shape((2, 3, 64))], [((2, 3, 64), fp4)])
    b = graph.op("cast", [graph.input("f32", w)], [((1, 5, 64), fp8)])
    zero = graph.const("f32", np.zeros(1, np.float32))
    graph.results = [
        graph.op("matmul_t", [a, b, zero, zero], [((2, 3, 5), "f32")]),
        graph.op("cast", [b], [((1, 5, 64), "f32")]),
        a,
    ]
    product, again, elements, scales = graph.run(tmp_path)
    x = x.reshape(2, 3, 64).astype(np.float64)
    assert_close(product, (8 * x @ w[0].T, 8 * abs(x) @ abs(w[0]).T))
    np.testing.assert_array_equal(again, w)
    np.testing.assert_array_equal(raw(elements), packed(x.astype(NUMPY[FP4])).ravel())
    assert set(raw(scales)) == {127 + 3}


def test_no_constant_stays_in_the_module(tmp_path):
    graph = Graph()
    b = graph.operand("f8E4M3FN", 1, 256, constant=True, k=1024)
    for _ in range(2):
        graph.matmul(graph.operand("f8E4M3FN", 1, 1, k=1024), b)
    graph.compile(tmp_path).save(tmp_path / "model")
    assert (tmp_path / "model/module.vmfb").stat().st_size < 256 * 1024
    assert 256 * 1024 < (tmp_path / "model/weights.safetensors").stat().st_size < 2 * 256 * 1024


def convolution(graph, element, sizes, pad, stride, dilation, *, constant=True, biases=5, dynamic=()):
    """Of a batch of two images of 64 channels by five kernels of 2 x 3. Returns PyTorch's result, in float64."""
    planes, exact = [], []
    for shape, is_constant in ((2, *sizes), False), ((5, 2, 3), constant):
        arrays = graph.draw(element, (*shape, 64)), graph.draw(E8M0, (*shape, 2))
        for kind, array in zip((element, E8M0), arrays, strict=True):
            planes.append(graph.const(kind, array) if is_constant else graph.input(kind, array, dynamic))
        values = arrays[0].astype(np.float64) * arrays[1].astype(np.float64).repeat(32, -1)
        exact.append(torch.tensor(values / 64 if element == MXINT8 else values).permute(0, 3, 1, 2))
    bias = graph.draw("f32", (biases,))
    given = F.pad(exact[0], (*pad[2:], *pad[:2])), exact[1], torch.tensor(bias).double().expand(5)
    expected = [F.conv2d(*each, stride, 0, dilation).permute(0, 2, 3, 1).numpy() for each in (given, map(abs, given))]
    shape = [None if axis in dynamic else size for axis, size in enumerate(expected[0].shape)]
    operands = [*planes, graph.const("f32", bias), *map(graph.shape, (pad, stride, dilation))]
    graph.results.append(graph.op("conv2d_block_scaled", operands, [(shape, "f32")], BLOCK))
    return expected


def test_block_scaled_convolutions(tmp_path):
    graph = Graph()
    expected = [
        convolution(graph, FP4, (5, 6), (1, 2, 0, 1), (3, 2), (1, 2)),
        convolution(graph, MXINT8, (4, 3), (0, 0, 1, 1), (1, 1), (2, 1), constant=False, biases=1),
        convolution(graph, "f8E4M3FN", (4, 5), (1, 1, 1, 1), (2, 1), (1, 1), dynamic=(0, 1)),
    ]
    model = graph.compile(tmp_path)
    *others, image, scales = (array if array.dtype == np.int8 else array.view(np.uint8) for array in graph.arrays)
    for got, exact in zip(model(*others, image, scales), expected, strict=True):
        assert_close(got, exact)
    assert_close(model(*others, image[1:], scales[1:])[2], [each[1:] for each in expected[2]])
    for bad in (image, scales[:, :2]), (image[:, :3], scales[:, :3]), (image[:, :0], scales[:, :0]):
        with pytest.raises(scaledmm.InputError, match=r"operands of tosa\.conv2d_block_scaled do not agree"):
            model(*others, *bad)


def test_a_convolution_goes_out_as_itself(tmp_path, capsys):
    graph, source, written = Graph(), tmp_path / "in.mlir", tmp_path / "out.mlir"
    expected = convolution(graph, "f8E5M2", (3, 4), (1, 0, 1, 0), (1, 2), (1, 1))
    source.write_text(graph.text())
    assert main(["compile", str(source), "--emit", "tosa", "-o", str(written)]) == 0
    validate(text := written.read_text())
    assert '"tosa.conv2d_block_scaled"' in text
    assert_close(run_reference_model(text, graph.arrays, 1)[0].view(np.float32).reshape(expected[0].shape), expected)
    assert main(["inspect", str(written), "--json"]) == 0
    (call,) = json.loads(capsys.readouterr().out)["calls"]
    assert (call["m"], call["n"], call["k"]) == (2 * 3 * 2, 5, 2 * 3 * 64) and "portable" not in call["kernel"]


def test_narrow_casts_row_gathers_and_integers(tmp_path):
    graph = Graph()
    for element, narrow in (FP4, "f8E4M3FN"), ("mxi8", "f8E5M2"), ("f6E3M2FN", "f16"):
        blocks = f"!tosa.block_scaled<BLOCK_SHAPE_32:{E8M0}:{element}>"
        x = graph.op("cast", [graph.input(narrow, graph.draw(narrow, (2, 5, 64)))], [((2, 5, 64), blocks)])
        at = graph.input("i32", np.int32([[3, 0], [1, 1]]))
        x = graph.op("row_gather", [x, at, graph.const("i32", np.int32([2]))], [((2, 4, 64), blocks)])
        graph.results.append(graph.op("cast", [x], [((2, 4, 64), narrow)]))
    a, b = (graph.input("i8", graph.draw(MXINT8, (2, rows, 7))) for rows in (3, 4))
    zeros = [graph.const("i8", np.int8([zero])) for zero in (5, -128)]
    graph.results.append(graph.op("matmul_t", [a, b, *zeros], [((2, 3, 4), "i32")]))
    operands = [a, at, graph.input("i32", np.int32([1]))]
    graph.arrays[5] = np.int32([[2, 0], [1, 1]])
    graph.results.append(graph.op("row_gather", operands, [((2, 2, 7), "i8")]))
    model = graph.compile(tmp_path)
    arrays = [array.view(np.uint8) if array.dtype.name.startswith("float8") else array for array in graph.arrays]
    for got, theirs in zip(model(*arrays), graph.reference(), strict=True):
        np.testing.assert_array_equal(raw(got), theirs)
    for place, values, cause in (1, [[4, 0], [0, 0]], "out of range for 5 rows"), (8, [2], "row_count .* must be 1"):
        with pytest.raises(scaledmm.InputError, match=cause):
            model(*arrays[:place], np.int32(values), *arrays[place + 1 :])


def test_a_cast_of_a_becomes_the_matmul_s_quantiser(tmp_path, capsys):
    """As in ExecuTorch's linears."""
    graph, magnitudes = Graph(), []
    for element in ELEMENTS:
        x = graph.input("f32", values := graph.draw("f32", (2, 3, 64)))
        a = graph.op("cast_to_block_scaled", [x], [((2, 3, 64), element), ((2, 3, 2), E8M0)], BLOCK)
        magnitudes.append(graph.matmul((a, values), graph.operand(element, 1, 5, constant=True))[1])
    for got, theirs, magnitude in zip(graph.run(tmp_path), graph.reference(), magnitudes, strict=True):
        assert_close(got, (theirs.view(np.float32).reshape(got.shape), magnitude))
    source = str(tmp_path / "graph.mlir")
    assert main(["compile", source, "--stop-after", "described", "-o", str(tmp_path / "described")]) == 0
    assert "tosa.cast_to_block_scaled" not in (tmp_path / "described" / "program.mlir").read_text()
    for target in "cpu", "cuda:sm_100":
        capsys.readouterr()
        assert main(["inspect", source, "--json", "--target", target]) == 0
        kernels = [call["kernel"] for call in json.loads(capsys.readouterr().out)["calls"]]
        assert len(kernels) == 6 and "portable" not in str(kernels), kernels
