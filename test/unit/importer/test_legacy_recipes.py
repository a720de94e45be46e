"""Which recipe a call of the older op gets, by the first row of its table that fits."""

import pytest
from support.specs import judged, rules_of, tensor

E4M3, FP4, E8M0, F32 = "float8_e4m3fn", "float4_e2m1fn_x2", "float8_e8m0fnu", "float32"


def v1(m, n, stored_k, scale_a, scale_b, scales=F32, a=E4M3, b=None, **more):
    operands = {"a": tensor(a, m, stored_k), "b": tensor(b or a, stored_k, n), "out_dtype": "bfloat16"}
    return operands | {"scale_a": tensor(scales, *scale_a), "scale_b": tensor(scales, *scale_b)} | more


def outcome(spec, **options):
    (call,) = judged([spec], **options)
    return call.recipe if call.verdict == "valid" else (call.verdict, *sorted(rules_of(call)))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (v1(4, 8, 16, [], [1, 1]), "TensorWise"),
        (v1(1, 1, 16, [1, 1], [1, 1]), "TensorWise"),
        (v1(4, 8, 16, [4, 1], [1, 8]), "RowWise"),
        (v1(1, 8, 16, [1, 1], [1, 8]), "RowWise"),
        (v1(200, 8, 640, [2, 5], [5, 8]), "128x128/1x128"),
        (v1(1, 8, 640, [1, 5], [5, 8]), "128x128/1x128"),
        (v1(4, 200, 528, [4, 5], [5, 2]), "1x128/128x128"),
        (v1(4, 100, 64, [4, 1], [1, 1]), "1x128/128x128"),
        (v1(4, 8, 640, [4, 5], [5, 8]), "1x128"),
        (v1(4, 8, 64, [512], [32, 16], E8M0), "MXFP8"),
        (v1(4, 8, 128, [1024], [1024], E8M0, FP4), "MXFP4"),
        (v1(4, 8, 64, [1024], [1024], E4M3, FP4), "NVFP4"),
        (v1(4, 256, 640, [4, 5], [8, 2]), ("invalid", "R9")),
        (v1(4, 8, 640, [4, 5], [8, 5]), ("invalid", "R9")),
        (v1(4, 8, 16, [4], [8]), ("invalid", "R9")),
        (v1(4, 8, 16, [4, 1], [8, 1]), ("invalid", "R9")),
        (v1(4, 8, 128, [512], [512], E8M0, FP4), ("invalid", "R9")),
        (v1(4, 8, 16, [], [], "bfloat16"), ("invalid", "R7")),
        (v1(4, 8, 16, [], [], a="bfloat16"), ("invalid", "R2")),
        (v1(4, 8, 16, [], [], bias=tensor(F32, 4)), ("invalid", "R10")),
        (v1(4, 8, 16, [], [], bias=tensor("int32", 8)), ("unsupported", "U5")),
        (v1(4, 8, 16, [], [], out_dtype="float64"), ("unsupported", "U6")),
    ],
)
def test_static_calls(spec, expected):
    assert outcome(spec) == expected


@pytest.mark.parametrize(
    ("spec", "case"),
    [
        (v1(4, 8, 64, [3], [5], E8M0, FP4, E4M3), "U1"),
        (v1(4, 8, 64, [3], [5], F32, E4M3, FP4), "U1"),
        (v1(4, 8, 64, [3], [5], F32, FP4), "U2"),
        (v1(4, 8, 64, [3], [5], E4M3, E4M3), "U2"),
    ],
)
def test_scale_sizes_are_unchecked_under_u1_and_u2(spec, case):
    assert outcome(spec) == ("unsupported", case)


@pytest.mark.parametrize(
    ("scale_result", "out_dtype", "expected"),
    [
        (tensor(F32, 1), "bfloat16", "RowWise"),
        (tensor(F32), E4M3, ("unsupported", "U8")),
        (tensor(F32), None, ("unsupported", "U8")),
        (tensor(F32, 2), "bfloat16", ("invalid", "R8")),
        (tensor("float16"), "bfloat16", ("invalid", "R7")),
    ],
)
def test_scale_result(scale_result, out_dtype, expected):
    assert outcome(v1(4, 8, 16, [4, 1], [1, 8], scale_result=scale_result, out_dtype=out_dtype)) == expected


def test_the_shapes_tell_the_layout_only_where_one_alone_fits():
    def layout(m, scale_a, scale_b, **more):
        (call,) = judged([v1(m, 128, 128, scale_a, scale_b, E8M0, **more)], None)
        return call.layout if call.verdict == "valid" else (*rules_of(call), "v1_scales" in call.reason, call.layout)

    assert [layout(4, [4, 4], [512]), layout(4, [512], [128, 4]), layout(128, [512], [32, 16])] == [
        "plain",
        "32_4_4",
        "32_4_4",
    ]
    assert layout(None, [None], [512], examples=[[5, 128], [128, 128], [512], [512]]) == "32_4_4"
    assert {layout(128, [128, 4], [128, 4]), layout(256, [1024], [512]), layout(None, [None], [512])} == {
        ("U11", True, "")
    }


def test_a_stated_layout_is_held_to_the_shapes():
    plain, either = v1(4, 8, 64, [4, 2], [8, 2], E8M0), v1(128, 128, 128, [128, 4], [128, 4], E8M0)
    assert [(call.verdict, call.layout) for call in judged([plain, either])] == [
        ("invalid", "32_4_4"),
        ("valid", "32_4_4"),
    ]
    assert {(call.verdict, call.layout) for call in judged([plain, either], "unswizzled")} == {("valid", "plain")}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (v1(None, 8, 256, [], []), "TensorWise"),
        (v1(None, 8, 256, [None, 1], [1, 8]), "RowWise"),
        (v1(None, 256, 256, [None, 2], [2, 2]), "1x128/128x128"),
        (v1(None, 8, 256, [None, 2], [2, 8]), ("unsupported", "U11")),
        (v1(None, 8, 256, [None, 2], [2, 8], examples=[[5, 256], [256, 8], [5, 2], [2, 8]]), "1x128"),
        (v1(None, 8, 256, [None, 2], [2, 8], examples=[[200, 256], [256, 8], [2, 2], [2, 8]]), "128x128/1x128"),
        (v1(None, 8, 256, [None, 2], [2, 8], examples=[[1, 256], [256, 8], [1, 2], [2, 8]]), ("unsupported", "U11")),
        (v1(None, 8, 256, [None, 2], [2, 8], examples=[[5, 256], [256, 8], [3, 2], [2, 8]]), ("invalid", "R9")),
        (v1(None, 8, 64, [None, 1], [1, 8], examples=[[5, 64], [64, 8], [5, 1], [1, 8]]), "RowWise"),
        (v1(None, 8, 64, [None], [512], E8M0, examples=[[5, 64], [64, 8], [10], [512]]), ("invalid", "R9")),
        (v1(4, 8, None, [], []), "TensorWise"),
        (v1(4, 200, None, [4, None], [None, 2]), ("unsupported", "U11")),
    ],
)
def test_dynamic_calls_take_their_recipe_from_the_examples_or_not_at_all(spec, expected):
    assert outcome(spec) == expected
