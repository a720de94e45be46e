"""Every call of fixtures/calls.json gets its verdict, for the rule that it names."""

import pytest
from support.specs import RECORDED, judged, recorded, rules_of

SIZE_FREE_RULES = ("R2", "R4", "R5", "R6", "R7", "R8")


def rule(spec):
    return spec["why"].partition(":")[0]


def with_operand_shapes(spec, shape):
    return spec | {name: spec[name] | {"shape": shape} for name in "ab"}


def test_each_call_gets_its_verdict_by_its_rule_alone():
    expected = {s["name"]: (s["verdict"], set() if s["verdict"] == "valid" else {rule(s)}) for s in RECORDED}
    found = {s["name"]: (call.verdict, rules_of(call)) for s, call in zip(RECORDED, judged(RECORDED), strict=True)}
    assert found == expected


@pytest.mark.parametrize("shape", [[None, None], None], ids=["dynamic", "unranked"])
def test_rules_that_need_no_size_hold_without_sizes(shape):
    specs = [spec for spec in RECORDED if rule(spec) in SIZE_FREE_RULES]
    assert {rule(spec) for spec in specs} == set(SIZE_FREE_RULES)
    calls = judged([with_operand_shapes(spec, shape) for spec in specs])
    assert [(call.verdict, rules_of(call)) for call in calls] == [("invalid", {rule(spec)}) for spec in specs]


@pytest.mark.parametrize(("shape", "verdict"), [([None, None], ("valid",)), (None, ("unsupported", "U10"))])
def test_valid_calls_verify_without_sizes_and_need_only_a_rank(shape, verdict):
    calls = judged([with_operand_shapes(spec, shape) for spec in RECORDED if spec["verdict"] == "valid"])
    assert {(call.verdict, *rules_of(call)) for call in calls} == {verdict}


def test_valid_calls_stay_valid_with_dynamic_m_n_and_one_k():
    specs = [spec for spec in RECORDED if spec["verdict"] == "valid"]
    erased = [
        spec | {"a": spec["a"] | {"shape": [None, None]}, "b": spec["b"] | {"shape": [spec["b"]["shape"][0], None]}}
        for spec in specs
    ]
    expected = [("valid", None, None, call.k) for call in judged(specs)]
    assert [(call.verdict, call.m, call.n, call.k) for call in judged(erased)] == expected


def test_l4_agrees_with_the_python_meta_of_2_13_where_blocks_are_whole():
    def has_whole_blocks(spec):
        (m, k), (_, n) = spec["a"]["shape"], spec["b"]["shape"]
        return k % 128 == 0 and (m if spec["recipe_a"] == [5] else n) % 128 == 0

    specs = [spec for spec in RECORDED if [5] in (spec["recipe_a"], spec["recipe_b"]) and has_whole_blocks(spec)]
    recorded_verdicts = [spec["torch_2_13_meta"] for spec in specs]
    assert set(recorded_verdicts) == {"accept", "reject"}
    assert ["reject" if call.verdict == "invalid" else "accept" for call in judged(specs)] == recorded_verdicts


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tensorwise", ("TensorWise", 32, 48, 64, "plain")),
        ("mxfp4_k256", ("MXFP4", 128, 128, 256, "32_4_4")),
        ("mixed_fp4_fp8_same_stored_k", ("MXFP4/MXFP8", 128, 128, 64, "32_4_4")),
        ("mxfp8_unswizzled_empty_swizzle", ("MXFP8", 128, 128, 128, "plain")),
        ("nvfp4_two_level", ("NVFP4 two-level", 128, 256, 128, "32_4_4")),
        ("block_1x128_128x128", ("1x128/128x128", 64, 256, 512, "plain/k_first")),
        ("swizzle_sides_differ", ("MXFP8", 128, 128, 128, "")),
        ("recipe_unknown", ("", 32, 48, 64, "")),
    ],
)
def test_a_call_tells_its_recipe_sizes_and_layout(name, expected):
    (call,) = judged([recorded(name)])
    assert (call.recipe, call.m, call.n, call.k, call.layout) == expected
