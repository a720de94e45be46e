import pytest
from support.specs import function, recorded

import scaledmm
from scaledmm.importer.dialect import call_sites, mlir_text
from scaledmm.ir.bindings import mlir, new_context
from scaledmm.ir.program import origin

CALL = function(recorded("tensorwise_empty_swizzle"))


def origin_of_call(text):
    (call,) = mlir_text.parse(text, "given.mlir").operations(call_sites.V2)
    return origin(call)


def test_the_stock_verifier_still_refuses_a_valid_call():
    """Once it does not, and reports every fault, calls need not be hidden from the parser."""
    with pytest.raises(mlir.MLIRError, match="swizzle"):
        mlir.Module.parse(CALL, new_context())


def test_a_call_keeps_its_line():
    text = "// a comment on torch.aten._scaled_mm_v2 %a : it -> stays one\n\n" + CALL
    line = next(number for number, content in enumerate(text.splitlines(), 1) if content.startswith("  %0 = "))
    assert str(origin_of_call(text)) == f"given.mlir:{line}"


def test_a_location_in_the_text_wins():
    text = CALL.replace("\n  return", ' loc("up"("model.py":7:0))\n  return')
    assert str(origin_of_call(text)) == "layer 'up' (model.py:7)"


def test_the_custom_syntax_of_irees_build_is_read():
    program = mlir_text.parse("\n\nutil.global private @count : i32\n" + CALL, "given.mlir")
    assert [str(origin(operation)) for operation in program.operations("util.global")] == ["given.mlir:3"]
    assert len(program.operations(call_sites.V2)) == 1


def test_text_that_no_build_reads_is_bad_input_with_its_line():
    with pytest.raises(scaledmm.InputError, match=r"^given\.mlir:3: .*'import'"):
        mlir_text.parse("\n\nimport torch\n", "given.mlir")
