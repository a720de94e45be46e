// RUN: scaledmm-opt %s --hoist-literals --describe-linears | FileCheck %s

// Only the product with a constant is described.
// CHECK-LABEL: @main
// CHECK: "scaledmm.matmul"
// CHECK-SAME: b = {constant = true, element = "float32"}, k = 8 : i64, n = 4 : i64, result = "float32"
// CHECK: torch.aten.linear
func.func @main(%x: !torch.vtensor<[?,8],f32>, %other: !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[?,4],f32> {
  %none = torch.constant.none
  %w = torch.vtensor.literal(dense<1.0> : tensor<4x8xf32>) : !torch.vtensor<[4,8],f32>
  %0 = torch.aten.linear %x, %w, %none : !torch.vtensor<[?,8],f32>, !torch.vtensor<[4,8],f32>, !torch.none -> !torch.vtensor<[?,4],f32>
  %1 = torch.aten.linear %0, %other, %none : !torch.vtensor<[?,4],f32>, !torch.vtensor<[4,4],f32>, !torch.none -> !torch.vtensor<[?,4],f32>
  return %1 : !torch.vtensor<[?,4],f32>
}
