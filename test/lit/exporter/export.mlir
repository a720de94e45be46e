// Each step reads the text that the one before it wrote. Only weights do not survive that.
// RUN: scaledmm-opt %s --call-tosa-functions --extract-matmuls | FileCheck %s --check-prefix MATMULS
// RUN: scaledmm-opt %s --call-tosa-functions --resolve-boundaries | tee %t.1 | FileCheck %s --check-prefix RESOLVED
// RUN: scaledmm-opt %t.1 --convert-torch-ops | tee %t.2 | FileCheck %s --check-prefix CONVERTED
// RUN: scaledmm-opt %t.2 --inline-tosa-calls --merge-equal-ops --separate-results --order-inputs --validate-tosa | FileCheck %s --check-prefix WHOLE

// MATMULS: scaledmm.notes = ["@matmul_0: MXFP8
// MATMULS-NEXT: func.func @matmul_0(
// MATMULS-NEXT: tosa.matmul_t_block_scaled
// MATMULS-NOT: @main

// TOSA can reshape FP8, but not E8M0, so the scales become an input of another shape.
// RESOLVED: func.func @main(%arg0: !torch.vtensor<[2,32],f8E4M3FN>, %arg1: !torch.vtensor<[2,1],f8E8M0FNU>, %arg2: tensor<1x2x1xf8E8M0FNU>)
// RESOLVED: %[[A:.*]] = tosa.reshape
// RESOLVED: call @scaledmm_tosa_0(%[[A]], %arg2, %{{.*}}, %arg2)
// RESOLVED: torch.aten.neg

// CONVERTED: func.func private @scaledmm_tosa_0
// CONVERTED-NEXT: tosa.matmul_t_block_scaled
// CONVERTED-NOT: torch.
// CONVERTED: call @scaledmm_tosa_0
// CONVERTED: tosa.negate
// CONVERTED-NOT: torch.

// WHOLE: is input_1, CHANGED: the scales of A
// WHOLE-SAME: extensions = [{{.*}}mxfp
// WHOLE-NEXT: func.func @main(%arg0: tensor<2x32xf8E4M3FN>, %arg1: tensor<1x2x1xf8E8M0FNU>)
// WHOLE: tosa.matmul_t_block_scaled {{.*}}scaledmm.seal
// WHOLE: %[[FIRST:.*]] = tosa.negate
// WHOLE: %[[SECOND:.*]] = tosa.identity %[[FIRST]]
// WHOLE: return %[[FIRST]], %[[SECOND]]
// WHOLE-NOT: func.func
!elements = !torch.vtensor<[2,32],f8E4M3FN>
!scales = !torch.vtensor<[2,1],f8E8M0FNU>
!result = !torch.vtensor<[2,2],f32>
#mx = {element = "float8_e4m3fn", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}}
func.func @main(%a: !elements, %s: !scales) -> (!result, !result) {
  %0 = "scaledmm.matmul"(%a, %s, %a, %s) {scaledmm.description = {a = #mx, b = #mx, m = 2, n = 2, k = 32, result = "float32"}} : (!elements, !scales, !elements, !scales) -> !result
  %1 = torch.aten.neg %0 : !result -> !result
  return %1, %1 : !result, !result
}
