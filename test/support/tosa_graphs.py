"""Writes TOSA by hand, to run in scaledmm and in Arm's reference model."""

import json

import numpy as np
from support.tosa_tools import NUMPY, run_reference_model

import scaledmm

E8M0, FP4, MXINT8 = "f8E8M0FNU", "f4E2M1FN", "!tosa.mxint8"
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
            array.view(np.uint8) if array.dtype.name.startswith(("float4", "float6", "float8")) else array
            for array in self.arrays
        ]
        return self.compile(folder, **options)(*arrays)

    def reference(self):
        return run_reference_model(self.text(), list(map(bit_packed, self.arrays, self.parameters)), len(self.results))


def names(values):
    return ", ".join(value[0] for value in values)


def typeof(value):
    _, shape, element = value
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape)
    return f"!tosa.shape<{len(shape)}>" if element == "shape" else f"tensor<{sizes}{element}>"


def packed(array):
    codes = array.view(np.uint8) if array.dtype == NUMPY[FP4] else None
    return array if codes is None else codes[..., ::2] | codes[..., 1::2] << 4


def bit_packed(array, parameter):
    """The reference model takes MXINT8 as unsigned bytes, and four FP6 values in three."""
    if parameter[2] == MXINT8:
        return array.view(np.uint8)
    if not array.dtype.name.startswith("float6"):
        return array
    bits = np.unpackbits(array.view(np.uint8)[..., None], axis=-1, count=6, bitorder="little")
    return np.packbits(bits.reshape(*array.shape[:-1], -1), axis=-1, bitorder="little")


def raw(result):
    return np.ascontiguousarray(result).view(np.uint8).ravel()
