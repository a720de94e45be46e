"""TOSA that other tools wrote, against Arm's reference model where that runs it, and NumPy elsewhere."""

import numpy as np
import pytest
from support.tosa_graphs import BLOCK, E8M0, FP4, MXINT8, Graph, packed, raw
from support.tosa_tools import NUMPY

import scaledmm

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
