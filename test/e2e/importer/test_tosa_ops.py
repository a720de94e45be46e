"""Each op of TOSA's table against Arm's reference model, with static sizes and with dynamic ones."""

import re

import numpy as np
import pytest
from support.tosa_graphs import Graph, raw
from support.tosa_tools import NUMPY

import scaledmm
from scaledmm.lowering.tosa.table import ATTRIBUTES

NAN, INF = np.nan, np.inf
EDGES = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-4, 49, 127.5, -128.5, 3e4, -6e4, INF, -INF, NAN, 20, -90, 90]
MODES = [f"nan_mode = #tosa.nan_mode<{mode}>" for mode in ("PROPAGATE", "IGNORE")]
LAST_PLACE = {"f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}
WINDOW = "kernel = array<i64: 3, 2>, stride = array<i64: 2, 1>, pad = array<i64: 1, 1, 0, 1>"
# test_tosa.py has these.
BLOCK_SCALED = """cast_from_block_scaled cast_to_block_scaled conv2d_block_scaled matmul_t matmul_t_block_scaled
    reshape_block_scaled row_gather row_gather_block_scaled"""
# The exporter's tests of state and of dynamic sizes read these back.
READ_BACK = """variable variable_read variable_write
    add_shape sub_shape mul_shape div_floor_shape div_ceil_shape mod_shape max_shape min_shape"""


class Cases(Graph):
    """Every result is compared. With `dynamic`, the first size of each input and each result is."""

    def __init__(self, dynamic):
        super().__init__()
        self.dynamic, self.errors = dynamic, []

    def given(self, element, values):
        with np.errstate(over="ignore"):
            return self.input(element, np.asarray(values).astype(NUMPY[element]), (0,) if self.dynamic else ())

    def number(self, element, *values):
        return self.const(element, np.array(values).astype(NUMPY[element]))

    def integers(self, element, *shape, low=None, high=None):
        limits = np.iinfo(NUMPY[element])
        low, high = limits.min if low is None else low, limits.max if high is None else high
        values = self.rng.integers(low, high, shape, endpoint=True)
        values.flat[: values.size // 2] = self.rng.choice([low, high, max(low, -1), max(low, 0), 1], values.size // 2)
        return self.given(element, values)

    def floats(self, element, *shape):
        return self.given(element, self.rng.normal(size=shape))

    def case(self, name, operands, attributes="", shape=None, element=None, places=0):
        """A float may be off by `places` last places of itself, or of 1 if it is smaller."""
        shape = operands[0][1] if shape is None else (None if self.dynamic else shape[0], *shape[1:])
        self.results.append(self.op(name, operands, [(shape, element or operands[0][2])], attributes))
        self.errors.append((self.lines[-1], places))
        return self.results[-1]


def float_arithmetic(g, element):
    x, column = g.given(element, [EDGES] * len(EDGES)), g.given(element, np.array(EDGES)[:, None])
    row, positive = g.given(element, [EDGES]), g.given(element, [[1e-4, 0.3, 1, 2, 49, 3e4, 7]])
    for name in "abs", "ceil", "floor", "identity":
        g.case(name, [row])
    for name in "exp", "erf", "tanh", "sigmoid", "reciprocal", "rsqrt", "log", "sin", "cos":
        g.case(name, [row], places=4)
    g.case("pow", [positive, g.given(element, [[0.5, -1.5, 7, 10, 0.5, 0, 2]])], places=4)
    g.case("negate", [row, *[g.number(element, 0)] * 2])
    g.case("sub", [g.case("add", [x, column]), row])
    g.case("mul", [x, column, g.number("i8", 0)])
    for name in "equal", "greater", "greater_equal":
        mask = g.case(name, [x, column], element="i1")
    g.case("select", [mask, row, column], element=element)
    for mode in MODES:
        g.case("maximum", [x, column], mode)
        g.case("minimum", [x, column], mode)
        g.case("clamp", [row], f"min_val = -1.5 : {element}, max_val = 2.0 : {element}, {mode}")


def float_reductions(g, element):
    rows = [[-INF] * 3, [INF] * 3, [1, NAN, 2], [NAN, -INF, NAN], [NAN] * 3, [-3, -1, -1], [2, INF, NAN]]
    x, image = g.given(element, rows), g.given(element, np.array(rows * 2).reshape(2, 7, 3, 1))
    for mode in MODES:
        for name in "reduce_max", "reduce_min":
            g.case(name, [x], f"axis = 1 : i32, {mode}", (7, 1))
        g.case("argmax", [x], f"axis = 1 : i32, {mode}", (7,), "i32")
        g.case("max_pool2d", [image], f"{WINDOW}, {mode}", (2, 4, 3, 1))
    g.case("reduce_sum", [g.given(element, g.rng.integers(-3, 4, (2, 40, 3)))], "axis = 1 : i32", (2, 1, 3))
    g.case("reduce_product", [g.given(element, g.rng.integers(-3, 4, (2, 4, 3)))], "axis = 2 : i32", (2, 4, 1))


def images(g, element):
    is_float = element != "i8"
    total, places = ("f32", 32 if element == "f32" else 4) if is_float else ("i32", 0)
    result = element if is_float else total

    def draw(*shape):
        return g.floats(element, *shape) if is_float else g.integers(element, *shape)

    def constant(kind, *shape):
        return g.const(kind, (g.rng.normal(size=shape) * (0.5 if is_float else 40)).astype(NUMPY[kind]))

    x, zeros = draw(2, 7, 5, 3), [g.number(element, 0 if is_float else zero) for zero in (-7, 100)]
    geometry = [g.shape(sizes) for sizes in ((3, 2), (2, 1), (1, 1, 0, 1))]
    g.case("avg_pool2d", [x, *zeros], f"{WINDOW}, acc_type = {total}", (2, 4, 5, 3), places=places)
    g.case("avg_pool2d_adaptive", [x, *zeros, *geometry], f"acc_type = {total}", (2, 4, 5, 3), places=places)
    g.case("max_pool2d", [x], WINDOW, (2, 4, 5, 3))
    g.case("max_pool2d_adaptive", [x, *geometry], "", (2, 4, 5, 3))
    how = f"pad = array<i64: 1, 1, 0, 2>, stride = array<i64: 2, 1>, dilation = array<i64: 1, 2>, acc_type = {total}"
    for name, filters, channels, biases in ("conv2d", (4, 3, 2, 3), 4, 1), ("depthwise_conv2d", (3, 2, 3, 2), 6, 6):
        operands = [x, constant(element, *filters), constant(result, biases), *zeros]
        g.case(name, operands, how, (2, 4, 5, channels), result, places)
    how = "pad = array<i64: 0, 1, 1, 0, 0, 0>, stride = array<i64: 1, 2, 1>, dilation = array<i64: 2, 1, 1>"
    operands = [draw(2, 4, 3, 3, 2), constant(element, 3, 2, 2, 2, 2), constant(result, 3), *zeros]
    g.case("conv3d", operands, f"{how}, acc_type = {total}", (2, 3, 2, 2, 3), result, places)
    g.case("matmul", [draw(2, 3, 9), draw(2, 9, 4), *zeros], "", (2, 3, 4), total, 32 * is_float)
    resizings = [(x, (4, 2, 3, 2), (-1, 0), (1, 0), (14, 7)), (draw(2, 1, 1, 3), (4, 2, 2, 1), (-1, 0), (1, 1), (2, 2))]
    for source, *shapes, sizes in resizings:
        for mode, kind in ("BILINEAR", result), ("NEAREST_NEIGHBOR", element):
            operands = [source, *map(g.shape, shapes)]
            g.case("resize", operands, f"mode = #tosa.resize_mode<{mode}>", (2, *sizes, 3), kind, places)


def integer_arithmetic(g, element):
    bits = int(element[1:])
    x, y, counts = (
        g.integers(element, 4, 16),
        g.integers(element, 1, 16),
        g.integers(element, 4, 16, low=0, high=bits - 1),
    )
    for name in "bitwise_and", "bitwise_or", "bitwise_xor":
        g.case(name, [x, y])
    g.case("bitwise_not", [x])
    for name in "logical_left_shift", "logical_right_shift":
        g.case(name, [x, counts])
    for rounds in "true", "false":
        g.case("arithmetic_right_shift", [x, counts], f"round = {rounds}")
    g.case("reduce_max", [x], "axis = 1 : i32", (4, 1))
    g.case("reduce_min", [x], "axis = 1 : i32", (4, 1))
    small = g.integers(element, 4, 16, low=-(2 ** (bits - 2)) + 1, high=2 ** (bits - 2) - 1)
    if bits < 32:
        g.case("mul", [x, y, g.number("i8", 0)], element="i32")
        g.case("clamp", [x], f"min_val = -100 : {element}, max_val = 7 : {element}")
        g.case("argmax", [x], "axis = 1 : i32", (4,), "i32")
        entries = g.rng.integers(-(2 ** (bits - 2)), 2 ** (bits - 2), 256 if bits == 8 else 513)
        g.case("table", [x, g.const(element, entries.astype(NUMPY[element]))], element="i8" if bits == 8 else "i32")
        g.case("negate", [x, *(g.number(element, zero * (bits == 8)) for zero in (100, -3))])
        return
    other = g.integers(element, 1, 16, low=1, high=2 ** (bits - 2))
    negative = g.case("negate", [other, *[g.number(element, 0)] * 2]) if bits == 32 else other
    for name in "add", "sub", "intdiv", "maximum", "minimum":
        g.case(name, [small, negative])
    for name in "equal", "greater", "greater_equal":
        g.case(name, [x, y], element="i1")
    g.case("abs", [small])
    g.case("clz", [x])
    g.case("mul", [x, y, g.number("i8", 0)])
    g.case("reduce_sum", [counts], "axis = 1 : i32", (4, 1))
    if bits == 32:
        g.case("mul", [x, negative, g.number("i8", 33)])


def rescalings(g):
    def rescale(x, element, shift, zeros=(0, 0), mode="SINGLE", unsigned=(False, False), wide=True, channels=1):
        kind, top = ("i32", 2**31) if wide else ("i16", 2**15)
        flags = {"scale32": wide, "per_channel": channels > 1, "input_unsigned": unsigned[0]}
        flags |= {"output_unsigned": unsigned[1], "rounding_mode": f"#tosa.rounding_mode<{mode}_ROUND>"}
        factors = g.number(kind, *g.rng.integers(top // 2, top, channels)), g.number("i8", *[shift] * channels)
        last = g.number(x[2], zeros[0]) if x[2] != "i48" else wide_zero, g.number(element, zeros[1])
        attributes = ", ".join(
            f"{name} = {str(value).lower() if value in (True, False) else value}" for name, value in flags.items()
        )
        g.case("rescale", [x, *factors, *last], attributes, element=element)

    sums, octets = g.integers("i32", 30, 20, low=-900, high=900), g.integers("i8", 30, 20)
    for mode in "SINGLE", "DOUBLE":
        rescale(sums, "i8", 33, (0, -9), mode, channels=20)
    rescale(sums, "i16", 9, wide=False)
    rescale(octets, "i8", 30, (5, 200), unsigned=(False, True))
    rescale(octets, "i16", 25, (200, 0), unsigned=(True, False))
    rescale(g.integers("i16", 3, 20), "i16", 31, (32768, 0), unsigned=(True, False))
    wide_zero = g.op("const", [], [((1,), "i48")], "values = dense<0> : tensor<1xi48>")
    factors = [g.integers("i16", 2, 3, 9), g.integers("i16", 2, 9, 4), *[g.number("i16", 0)] * 2]
    rescale(g.op("matmul", factors, [((factors[0][1][0], 3, 4), "i48")]), "i32", 20, wide=False)


def casts(g):
    numbers = [value for value in EDGES if value == value] + [2.0**31, -(2.0**31), 3e9, 32767.5, 8388607.5]
    for source in "f32", "f16", "bf16":
        x = g.given(source, [numbers])
        for element in "i8", "i16", "i32", "f32" if source != "f32" else "f16", "f8E5M2":
            g.case("cast", [x], element=element)
    for source in "i8", "i16", "i32":
        x = g.integers(source, 2, 16)
        for element in sorted({"i1", "i8", "i16", "i32", "f32", "f16", "bf16"} - {source}):
            g.case("cast", [x], element=element)
        g.case("cast", [x], "input_unsigned = true", element="f32")
        g.case("cast", [x], "input_unsigned = true", element="i64" if source == "i32" else "i32")
    g.case("cast", [g.case("cast", [x], element="i64")], element="i32")
    g.case("cast", [g.given("i1", [[0, 1]])], element="i8")


def booleans(g):
    x, y = g.given("i1", [[0, 0], [0, 1], [1, 1]]), g.given("i1", [[1, 0]])
    for name in "logical_and", "logical_or", "logical_xor":
        g.case(name, [x, y])
    g.case("logical_not", [x])
    for name in "reduce_all", "reduce_any":
        g.case(name, [x], "axis = 1 : i32", (3, 1))


def moves(g, element):
    x, y = (
        g.given(element, g.rng.integers(-8, 8, (2, rows, 3)) * (element != "i1" or g.rng.integers(0, 2, 3)))
        for rows in (4, 2)
    )
    g.case("concat", [x, y, x], "axis = 1 : i32", (2, 10, 3))
    g.case("concat", [x, x], "axis = 0 : i32", (4, 4, 3))
    g.case("pad", [x, g.shape((1, 0, 0, 2, 1, 1)), g.number(element, 1)], "", (3, 6, 5))
    g.case("slice", [x, g.shape((1, 1, 0)), g.shape((1, 2, 2))], "", (1, 2, 2))
    g.case("reverse", [x], "axis = 0 : i32")
    g.case("tile", [x, g.shape((2, 1, 3))], "", (4, 4, 9))
    g.case("transpose", [x], "perms = array<i32: 0, 2, 1>", (2, 3, 4))
    g.case("reshape", [x, g.shape((4, 6))], "", (4, 6))
    indices = g.given("i32", [[3, 0], [1, 2]])
    g.case("gather", [x, indices], "", (2, 2, 3))
    g.case("scatter", [x, indices, y])


def _each(function, *elements):
    return [lambda g, element=element: function(g, element) for element in elements]


GROUPS = {
    "floats": [*_each(float_arithmetic, "f32"), *_each(float_reductions, "f32"), *_each(images, "f32")],
    "integers": [*_each(integer_arithmetic, "i8", "i32"), rescalings, booleans, *_each(images, "i8")],
    "casts and moves": [casts, *_each(moves, "f32", "i1")],
    "bfloat16": [*_each(float_arithmetic, "bf16"), *_each(float_reductions, "bf16"), *_each(images, "bf16")],
    "float16": [*_each(float_arithmetic, "f16"), *_each(float_reductions, "f16"), *_each(images, "f16")],
    "other types": [*_each(integer_arithmetic, "i16", "i64"), *_each(moves, "i8", "i32", "bf16", "f8E4M3FN")],
}


def built(group, dynamic):
    cases = Cases(dynamic)
    for add in GROUPS[group]:
        add(cases)
    return cases


@pytest.mark.parametrize("sizes", ["static", "dynamic"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.always("floats-static", "moves-static")
def test_each_op_equals_the_reference_model(tmp_path, group, sizes):
    cases, wrong = built(group, sizes == "dynamic"), []
    pairs = zip(built(group, False).reference(), cases.run(tmp_path), strict=True)
    for pair, (_, _, element), (line, places) in zip(pairs, cases.results, cases.errors, strict=True):
        wanted, got = (raw(each).view(NUMPY[element]) for each in pair)
        if "f" in element:
            error = places * LAST_PLACE.get(element, 0)
            same = np.isclose(got.astype(float), wanted.astype(float), error, error, equal_nan=True)
        else:
            same = got == wanted
        if not same.all():
            wrong.append(f"{line}\n  at {np.flatnonzero(~same)[:5]}: {got[~same][:5]}, not {wanted[~same][:5]}")
    assert not wrong, "\n".join(wrong)


CONTROL_FLOW = """
func.func @main(%x: tensor<?xf32>, %times: tensor<i32>, %flag: tensor<i1>) -> (tensor<?xf32>, tensor<?x2xf32>) {
  %zero = arith.constant dense<0> : tensor<i32>
  %one = "tosa.const"() {values = dense<1> : tensor<i32>} : () -> tensor<i32>
  %last:2 = "tosa.while_loop"(%zero, %x) ({
  ^bb0(%i: tensor<i32>, %y: tensor<?xf32>):
    %more = "tosa.greater"(%times, %i) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "tosa.yield"(%more) : (tensor<i1>) -> ()
  }, {
  ^bb0(%i: tensor<i32>, %y: tensor<?xf32>):
    %next = "tosa.add"(%i, %one) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %sum = "tosa.add"(%y, %x) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
    "tosa.yield"(%next, %sum) : (tensor<i32>, tensor<?xf32>) -> ()
  }) : (tensor<i32>, tensor<?xf32>) -> (tensor<i32>, tensor<?xf32>)
  %chosen = "tosa.cond_if"(%flag, %last#1) ({
  ^bb0(%y: tensor<?xf32>):
    %size = "tosa.abs"(%y) {mytool.note = "of no consequence"} : (tensor<?xf32>) -> tensor<?xf32>
    "tosa.yield"(%size) : (tensor<?xf32>) -> ()
  }, {
  ^bb0(%y: tensor<?xf32>):
    "tosa.yield"(%y) : (tensor<?xf32>) -> ()
  }) : (tensor<i1>, tensor<?xf32>) -> tensor<?xf32>
  %rows = "tosa.dim"(%x) {axis = 0 : i32} : (tensor<?xf32>) -> !tosa.shape<1>
  %two = "tosa.const_shape"() {values = dense<2> : tensor<1xindex>} : () -> !tosa.shape<1>
  %shape = "tosa.concat_shape"(%rows, %two) : (!tosa.shape<1>, !tosa.shape<1>) -> !tosa.shape<2>
  %twice = "tosa.tile"(%x, %two) : (tensor<?xf32>, !tosa.shape<1>) -> tensor<?xf32>
  %pairs = "tosa.reshape"(%twice, %shape) : (tensor<?xf32>, !tosa.shape<2>) -> tensor<?x2xf32>
  return %chosen, %pairs : tensor<?xf32>, tensor<?x2xf32>
}"""


def compiled(folder, text):
    (folder / "m.mlir").write_text(text)
    return scaledmm.compile(folder / "m.mlir", threads=1)


def test_control_flow_and_shapes(tmp_path):
    model, x = compiled(tmp_path, CONTROL_FLOW), np.float32([1, -2, 3])
    for times, flag, wanted in (0, False, [1, -2, 3]), (2, True, [3, 6, 9]), (3, False, [4, -8, 12]):
        chosen, pairs = model(x, np.array(times, np.int32), np.array(flag))
        assert (chosen.tolist(), pairs.tolist()) == (wanted, [[1, -2], [3, 1], [-2, 3]])


def test_every_op_of_the_table_has_a_case():
    texts = [CONTROL_FLOW, *(built(group, False).text() for group in ("floats", "integers", "casts and moves"))]
    tested = {*re.findall(r'"tosa\.(\w+)"', "".join(texts)), *BLOCK_SCALED.split(), *READ_BACK.split()}
    assert {f"tosa.{name}" for name in tested} == set(ATTRIBUTES)


def test_indices_divisors_and_sizes_are_checked(tmp_path):
    g = Cases(dynamic=True)
    rows, x = g.given("f32", np.ones((1, 4, 2))), g.given("i32", [6, 8, 9])
    g.case("gather", [rows, g.given("i32", [[3, 0]])], "", (1, 2, 2))
    g.case("scatter", [rows, g.given("i32", [[3]]), g.given("f32", [[[5, 5]]])])
    g.case("intdiv", [x, g.given("i32", [2])])
    g.case("table", [g.given("i8", [127]), g.given("i8", range(-128, 128))])
    g.case("slice", [g.given("f32", [1, 2, 3]), g.shape([1]), g.shape([2])], "", (2,))
    parts = [g.input("f32", np.ones((2, 2), np.float32), dynamic=(1,)) for _ in range(2)]
    g.case("concat", parts, "axis = 0 : i32", (4, None))
    g.case("max_pool2d", [g.input("f32", np.ones((1, 3, 2, 1), np.float32), (1,))], WINDOW, (1, 2, 2, 1))
    model = g.compile(tmp_path)
    assert model(*g.arrays)[2].tolist() == [3, 4, 4]
    for place, values, message in [
        *((2, [[0, index]], "an index of tosa.gather is out of range for 4 rows") for index in (4, -1, 2**31 - 1)),
        (2, [[0, 0], [0, 0]], "the sizes of the operands of tosa.gather"),
        *((3, [[index]], "an index of tosa.scatter") for index in (4, -(2**31))),
        (4, np.ones((2, 1, 2)), "the sizes of the operands of tosa.scatter"),
        (5, [1, 0, 1], "tosa.intdiv divides by zero"),
        (5, [1, 1], "the sizes of the operands of tosa.intdiv"),
        (7, range(100), "the sizes of the operands of tosa.table"),
        (8, [1, 2], "the sizes of the operands of tosa.slice"),
        (10, np.ones((2, 1)), "the sizes of the operands of tosa.concat"),
        (11, np.ones((1, 1, 2, 1)), "the sizes of the operands of tosa.max_pool2d"),
    ]:
        arrays = [np.array(values, array.dtype) if i == place else array for i, array in enumerate(g.arrays)]
        with pytest.raises(scaledmm.InputError, match=rf"graph\.mlir:\d+: {message}"):
            model(*arrays)


def test_what_newer_tools_write(tmp_path):
    target = 'specification_version = "1.1.draft", level = "8k", profiles = [pro_fp], extensions = []'
    module = f"""
module attributes {{tosa.target_env = #tosa.target_env<{target}>}} {{
  func.func @main(%x: tensor<2xi8>) -> tensor<2xf32> {{
    %y = CAST : (tensor<2xi8>) -> tensor<2xf32>
    return %y : tensor<2xf32>
  }}
}}"""
    for cast in '"tosa.cast"(%x) <{input_unsigned = true}> {my.note}', "tosa.cast %x input_unsigned(true)":
        assert compiled(tmp_path, module.replace("CAST", cast))(np.int8([127, -1])).tolist() == [127, 255]


def test_what_has_no_test_is_refused(tmp_path):
    with pytest.raises(scaledmm.UnsupportedProgramError) as caught:
        compiled(
            tmp_path,
            """!t = tensor<1x2x2xf32>
func.func @main(%x: !t) -> !t {
  %0 = "tosa.abs"(%x) {saturate = true} : (!t) -> !t
  %1:2 = "tosa.fft2d"(%0, %0) {inverse = false} : (!t, !t) -> (!t, !t)
  %2 = linalg.add ins(%1#0, %x : !t, !t) outs(%x : !t) -> !t
  %3 = math.sqrt %2 : !t
  return %3 : !t
}""",
        )
    assert re.findall(r"m\.mlir:(\d): (\S+ \S+ \S+ \S+ \S+)", str(caught.value)) == [
        ("3", "tosa.abs has the attribute saturate,"),
        ("4", "tosa.fft2d is not an op"),
        ("5", "linalg.add is of neither the"),
        ("6", "math.sqrt is of neither the"),
    ]


def test_ops_in_combination(tmp_path):
    """A long sum, a constant's sum, a gather from a slice, a scatter of its target's own rows, and a large misfit."""
    g = Cases(dynamic=True)
    g.case("reduce_sum", [g.given("f32", np.full(2**22, 0.1))], "axis = 0 : i32", (1,))
    count = g.op("dim", [g.given("f32", np.zeros(64))], [((1,), "shape")], "axis = 0 : i32")
    g.case("reduce_sum", [g.op("tile", [g.number("f32", 1), count], [((None,), "f32")])], "axis = 0 : i32", (1,))
    rows = g.op("abs", [g.input("f32", np.arange(12, dtype=np.float32).reshape(1, 4, 3))], [((1, 4, 3), "f32")])
    indices = g.input("i32", np.int32([[1, 2, 3]]))
    columns = g.op("slice", [rows, g.shape((0, 0, 1)), g.shape((1, 4, 2))], [((1, 4, 2), "f32")])
    first = g.op("slice", [rows, g.shape((0, 0, 0)), g.shape((1, 3, 3))], [((1, 3, 3), "f32")])
    g.case("gather", [columns, indices], "", (1, 3, 2))
    g.case("scatter", [rows, indices, first])
    parts = [g.op("abs", [g.input("f32", np.ones((2, 2), np.float32), (1,))], [((2, None), "f32")]) for _ in range(2)]
    g.case("concat", parts, "axis = 0 : i32", (4, None))
    model = g.compile(tmp_path)
    total, ones, gathered, shifted, _ = model(*g.arrays)
    assert total[0] == pytest.approx(0.1 * 2**22, rel=3e-5) and ones[0] == 64
    assert gathered.tolist() == [[[4, 5], [7, 8], [10, 11]]] and shifted[0, :, 0].tolist() == [0, 0, 3, 6]
    with pytest.raises(scaledmm.InputError, match=r"operands of tosa\.concat"):
        model(*g.arrays[:-1], np.ones((2, 2**22), np.float32))
