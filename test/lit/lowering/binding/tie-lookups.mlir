// RUN: scaledmm-opt %s --hoist-literals --describe-linears --legalise --tie-lookups --bind-kernels --target cpu:x86-64-v3 | FileCheck %s

// The lookup puts each float together from four bytes of the matmul's panels.
// CHECK-LABEL: func.func @main
// CHECK-NOT: name = "literal_0"}
// CHECK: %[[PANELS:.*]] = "scaledmm.weight"() {name = "literal_0+panel16
// CHECK-COUNT-4: tensor.extract %[[PANELS]]
// CHECK-NOT: name = "literal_0"}
func.func @main(%ids: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,4],f32> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %padding = torch.constant.int -1
  %weight = torch.vtensor.literal(dense<1.0> : tensor<4x8xf32>) : !torch.vtensor<[4,8],f32>
  %0 = torch.aten.embedding %weight, %ids, %padding, %false, %false : !torch.vtensor<[4,8],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool -> !torch.vtensor<[3,8],f32>
  %1 = torch.aten.linear %0, %weight, %none : !torch.vtensor<[3,8],f32>, !torch.vtensor<[4,8],f32>, !torch.none -> !torch.vtensor<[3,4],f32>
  return %1 : !torch.vtensor<[3,4],f32>
}
