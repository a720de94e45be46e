"""A kernel's body leaves the module and comes back, or the compile fails. The CPU kernels' tests run it."""

import re

import pytest

from scaledmm.driver.kernel_bodies import KernelBodies

MODULE = """\
#map = affine_map<(d0) -> (d0)>
"builtin.module"() ({
      "func.func"() <{function_type = (index, index, !stream.binding) -> (), sym_name = "fill"}> ({
      ^bb0(%arg1: index, %arg12: index, %arg2: !stream.binding):
        %1 = "arith.constant"() <{value = 0 : index}> : () -> index
        %2 = "stream.binding.subspan"(%arg2, %1, %arg12) : (!stream.binding, index, index) -> memref<?xi8>
        %21 = "stream.dispatch.workgroup.id"() {dimension = 0 : index} : () -> index
        "some.op"(%2, %21, %arg1) {asm = "mov %rsp, %2", map = #map} : (memref<?xi8>, index, index) -> ()
        "func.return"() : () -> ()
      }) {translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} : () -> ()
"""
HALFWAY = "func.func @fill() {\n  %9:2 = util.optimization_barrier {scaledmm.body = 7 : i64} %21, %c4 : x, index\n}"


def test_a_body_comes_back_with_irees_names_and_its_own_lines():
    bodies = KernelBodies(MODULE, "in.mlir")
    assert "some.op" not in bodies.rest and bodies.rest.count("\n") == MODULE.count("\n")
    assert '"util.optimization_barrier"(%2, %arg1)' in bodies.rest
    assert [line.strip() for line in bodies.put_back(HALFWAY).splitlines()[1:-1]] == [
        '%body_0 = "hal.interface.workgroup.id"() {dimension = 0 : index} : () -> index loc("in.mlir":7:1)',
        '"some.op"(%21, %body_0, %c4) {asm = "mov %rsp, %2", map = affine_map<(d0) -> (d0)>}'
        ' : (memref<?xi8>, index, index) -> () loc("in.mlir":8:1)',
    ]


def test_a_kernel_is_never_left_empty():
    with pytest.raises(AssertionError, match="lost the body of fill"):
        KernelBodies(MODULE, "in.mlir").put_back("func.func @fill() {\n  return\n}")


def test_equal_bodies_have_equal_stand_ins_and_others_do_not():
    kernel = MODULE[MODULE.index('      "func.func"') :]
    copies = kernel.replace("%21", "%31").replace("fill", "same"), kernel.replace("mov", "add").replace("fill", "other")
    assert re.findall(r"scaledmm.body = (\d+)", KernelBodies(MODULE + "".join(copies), "").rest) == ["7", "7", "23"]
