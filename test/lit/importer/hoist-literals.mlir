// RUN: scaledmm-opt %s --hoist-literals | FileCheck %s

// CHECK-LABEL: @main
// CHECK: %[[WEIGHT:.*]] = "scaledmm.weight"() {name = "literal_0"}
// CHECK: %[[SIZES:.*]] = torch.vtensor.literal(dense<[2, 3]>
// CHECK: return %[[WEIGHT]], %[[SIZES]]
func.func @main() -> (!torch.vtensor<[2],f32>, !torch.vtensor<[2],si64>) {
  %0 = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %1 = torch.vtensor.literal(dense<[2, 3]> : tensor<2xsi64>) : !torch.vtensor<[2],si64>
  return %0, %1 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],si64>
}
