// RUN: scaledmm-opt %s --describe-tosa-calls --mark-extreme-scales --target h100 | FileCheck %s
// RUN: scaledmm-opt %s --describe-tosa-calls --mark-extreme-scales --target b200 | FileCheck %s --check-prefix UNIT

// Scales that are inputs may be anything. That matters only where the GPU decodes the elements.
// CHECK: "scaledmm.matmul"
// CHECK-SAME: extreme_scales = true
// UNIT: "scaledmm.matmul"
// UNIT-NOT: extreme_scales
func.func @main(%a: tensor<1x4x32xf8E4M3FN>, %s: tensor<1x4x1xf8E8M0FNU>) -> tensor<1x4x4xf32> {
  %0 = "tosa.matmul_t_block_scaled"(%a, %s, %a, %s) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<1x4x32xf8E4M3FN>, tensor<1x4x1xf8E8M0FNU>, tensor<1x4x32xf8E4M3FN>, tensor<1x4x1xf8E8M0FNU>) -> tensor<1x4x4xf32>
  return %0 : tensor<1x4x4xf32>
}
