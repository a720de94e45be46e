// RUN: scaledmm-opt %s --hoist-literals --bind-weights | FileCheck %s

// CHECK: "util.global"() {initial_value = #flow.parameter.named<"model"::"literal_0"> : tensor<2xf32>, sym_name = "[[NAME:[a-z_0-9]+]]"
// CHECK: "util.global.load"() {global = @[[NAME]]}
func.func @main() -> !torch.vtensor<[2],f32> {
  %0 = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}
