// RUN: scaledmm-opt %s --hoist-literals --describe-linears --merge-linears --target h100 | FileCheck %s
// RUN: scaledmm-opt %s --hoist-literals --describe-linears --add-few-rows-entry --target h100 | FileCheck %s --check-prefix FEW
// RUN: scaledmm-opt %s --hoist-literals --describe-linears --add-few-rows-entry --merge-linears | FileCheck %s --check-prefix CPU

// CHECK: "scaledmm.weight"() {name = "literal_0|literal_1/b"} : () -> tensor<6x8xf32>
// CHECK: "scaledmm.matmul"{{.*}} n = 6
// CHECK-COUNT-2: torch.aten.slice.Tensor
// CHECK-NOT: "scaledmm.matmul"

// FEW: func.func @few_rows(
// FEW: func.func @main(

// CPU-NOT: @few_rows
// CPU-COUNT-2: "scaledmm.matmul"
func.func @main(%x: !torch.vtensor<[?,8],f32>) -> (!torch.vtensor<[?,4],f32>, !torch.vtensor<[?,2],f32>) {
  %none = torch.constant.none
  %first = torch.vtensor.literal(dense<1.0> : tensor<4x8xf32>) : !torch.vtensor<[4,8],f32>
  %second = torch.vtensor.literal(dense<2.0> : tensor<2x8xf32>) : !torch.vtensor<[2,8],f32>
  %0 = torch.aten.linear %x, %first, %none : !torch.vtensor<[?,8],f32>, !torch.vtensor<[4,8],f32>, !torch.none -> !torch.vtensor<[?,4],f32>
  %1 = torch.aten.linear %x, %second, %none : !torch.vtensor<[?,8],f32>, !torch.vtensor<[2,8],f32>, !torch.none -> !torch.vtensor<[?,2],f32>
  return %0, %1 : !torch.vtensor<[?,4],f32>, !torch.vtensor<[?,2],f32>
}
