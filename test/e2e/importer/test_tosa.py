"""TOSA that other tools wrote, against Arm's reference model where that runs it, and NumPy elsewhere."""

import json

import numpy as np
import pytest
from support.tosa_tools import NUMPY, run_reference_model

import scaledmm

E8M0, FP4, MXINT8 = "f8E8M0FNU", "f4E2M1FN", "!tosa.mxint8"
ELEMENTS = (FP4, "f6E2M3FN", "f6E3M2FN", "f8E4M3FN", "f8E5M2", MXINT8)
BLOCK = "block_size = #tosa.block_size<BLOCK_SIZE_32>"


class Graph:
    """A `@main` under construction. A value is (name, shape, element type), and a size of None is dynamic."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.parameters, self.arrays, self.lines, self.results = [], [], [], []

    def draw(self, element, shape):
        if element == MXINT8:
            return self.rng.integers(-128, 128, shape, np.int8)
        values = 2.0 ** self.rng.integers(-4, 5, shape) if element == E8M0 else 2 * self.rng.normal(size=shape)
        return values.astype(NUMPY[element])

    def input(self, element, array, dynamic=()):
        shape = tuple(None if axis in dynamic else size for axis, size in enumerate(array.shape))
        self.parameters.append((f"%arg{len(self.parameters)}", shape, element))
        self.arrays.append(packed(array))
        return self.parameters[-1]

    def const(self, element, array):
        type = typeof(("", array.shape, element))
        literal = f'dense<"0x{array.tobytes().hex()}"> : {type}'
        if element == MXINT8:
            strings = np.vectorize("0x{:02X}".format)(array.view(np.uint8))
            literal = f"dense<{json.dumps(strings.tolist())}> : {type}"
        return self.op("const", [], [(array.shape, element)], f"values = {literal}")

    def shape(self, sizes):
        values = f"values = dense<{list(sizes)}> : tensor<{len(sizes)}xindex>"
        return self.op("const_shape", [], [(sizes, "shape")], values)

    def op(self, name, operands, types, attributes=""):
        results = [(f"%v{len(self.lines)}_{index}", *type) for index, type in enumerate(types)]
        signature = f"({', '.join(map(typeof, operands))}) -> ({', '.join(map(typeof, results))})"
        self.lines.append(f'{names(results)} = "tosa.{name}"({names(operands)}) {{{attributes}}} : {signature}')
        return results[0] if len(results) == 1 else results

    def operand(self, element, batch, rows, constant=False, dynamic=(), k=64):
        """Elements and scales, and the float64 values that they stand for."""
        arrays = self.draw(element, (batch, rows, k)), self.draw(E8M0, (batch, rows, k // 32))
        values = [
            self.const(kind, array) if constant else self.input(kind, array, dynamic)
            for kind, array in zip((element, E8M0), arrays, strict=True)
        ]
        exact = arrays[0].astype(np.float64) * arrays[1].astype(np.float64).repeat(32, -1)
        return values, exact / 64 if element == MXINT8 else exact

    def matmul(self, a, b):
        self.results.append(
            self.op("matmul_t_block_scaled", [*a[0], *b[0]], [((*a[0][0][1][:2], b[0][0][1][1]), "f32")], BLOCK)
        )
        return a[1] @ b[1].transpose(0, 2, 1), abs(a[1]) @ abs(b[1]).transpose(0, 2, 1)

    def text(self):
        parameters = ", ".join(f"{value[0]}: {typeof(value)}" for value in self.parameters)
        types = ", ".join(map(typeof, self.results))
        return "\n".join(
            [
                f"func.func @main({parameters}) -> ({types}) {{",
                *self.lines,
                f"return {names(self.results)} : {types}",
                "}",
            ]
        )

    def compile(self, folder, **options):
        (folder / "graph.mlir").write_text(self.text())
        return scaledmm.compile(folder / "graph.mlir", threads=1, **options)

    def run(self, folder, **options):
        arrays = [
            array.view(np.uint8) if array.itemsize == 1 and array.dtype != np.int8 else array for array in self.arrays
        ]
        return self.compile(folder, **options)(*arrays)

    def reference(self):
        return run_reference_model(self.text(), list(map(bit_packed, self.arrays)), len(self.results))


def names(values):
    return ", ".join(value[0] for value in values)


def typeof(value):
    _, shape, element = value
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape)
    return f"!tosa.shape<{len(shape)}>" if element == "shape" else f"tensor<{sizes}{element}>"


def packed(array):
    codes = array.view(np.uint8) if array.dtype == NUMPY[FP4] else None
    return array if codes is None else codes[..., ::2] | codes[..., 1::2] << 4


def bit_packed(array):
    """The reference model takes MXINT8 as unsigned bytes, and four FP6 values in three."""
    if array.dtype == np.int8:
        return array.view(np.uint8)
    if not array.dtype.name.startswith("float6"):
        return array
    bits = np.unpackbits(array.view(np.uint8)[..., None], axis=-1, count=6, bitorder="little")
    return np.packbits(bits.reshape(*array.shape[:-1], -1), axis=-1, bitorder="little")


def raw(result):
    return np.ascontiguousarray(result).view(np.uint8).ravel()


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
