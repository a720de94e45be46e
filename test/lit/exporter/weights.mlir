// RUN: scaledmm-opt %s --hoist-literals --describe-weight-only | FileCheck %s --check-prefix DESCRIBED
// RUN: scaledmm-opt %s --hoist-literals --describe-weight-only --call-tosa-functions --resolve-boundaries --convert-torch-ops --embed-weights | FileCheck %s

// DESCRIBED: "scaledmm.matmul"(%arg0, {{.*}} -> !torch.vtensor<[2,4],f32>

// CHECK-LABEL: func.func @main
// CHECK: %[[B:.*]] = "tosa.const"() <{values = dense<2.000000e+00> : tensor<1x4x8xf32>}>
// CHECK: call @scaledmm_tosa_0(%{{.*}}, %[[B]])
func.func @main(%x: !torch.vtensor<[2,8],f32>) -> !torch.vtensor<[2,4],f32> {
  %none = torch.constant.none
  %w = torch.vtensor.literal(dense<2.0> : tensor<4x8xf32>) : !torch.vtensor<[4,8],f32>
  %0 = torch.operator "torch.scaledmm.linear"(%x, %w, %none, %none, %none, %none, %none) : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[4,8],f32>, !torch.none, !torch.none, !torch.none, !torch.none, !torch.none) -> !torch.vtensor<[2,4],f32>
  return %0 : !torch.vtensor<[2,4],f32>
}
