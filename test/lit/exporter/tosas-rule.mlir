// A rule stays as it is unless --tosa-cast asks for TOSA's.
// RUN: scaledmm-opt %s --use-tosas-rule | FileCheck %s --check-prefix KEPT
// RUN: scaledmm-opt %s --use-tosas-rule --tosa-cast | FileCheck %s --check-prefix CHANGED

// KEPT: rule = "torchao.mxfp8_rceil"
// CHANGED: rule = "tosa.float8_e4m3fn"
!x = !torch.vtensor<[2,32],f32>
!elements = !torch.vtensor<[2,32],f8E4M3FN>
!scales = !torch.vtensor<[2,1],f8E8M0FNU>
!result = !torch.vtensor<[2,2],f32>
#scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}
#a = {element = "float8_e4m3fn", scale = #scale, quantiser = {rule = "torchao.mxfp8_rceil", source = "float32"}}
#b = {element = "float8_e4m3fn", scale = #scale}
func.func @main(%x: !x, %b: !elements, %s: !scales) -> !result {
  %0 = "scaledmm.matmul"(%x, %b, %s) {scaledmm.description = {a = #a, b = #b, m = 2, n = 2, k = 32, result = "float32"}} : (!x, !elements, !scales) -> !result
  return %0 : !result
}
