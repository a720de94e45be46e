// RUN: scaledmm-opt %s --describe-cached-ops --bridge-state | FileCheck %s --check-prefix BRIDGED
// RUN: scaledmm-opt %s --describe-cached-ops --bridge-state --convert-torch-ops --write-variables | FileCheck %s

// BRIDGED: "scaledmm.cached_attention"({{.*}} : (tensor<1x64xf32>, {{.*}} -> tensor<1x64xf32>

// CHECK-COUNT-2: tosa.variable{{[" ]}}
// CHECK-LABEL: @main
// CHECK: tosa.variable_read
// CHECK: tosa.variable_write
// CHECK-NOT: "scaledmm.cached_attention"
!query = !torch.vtensor<[1,64],f32>
!key = !torch.vtensor<[1,32],f32>
!places = !torch.vtensor<[1],si64>
!cache = !torch.vtensor<[1,8,2,16],f32>
"scaledmm.state"() {name = "keys", type = !cache} : () -> ()
"scaledmm.state"() {name = "values", type = !cache} : () -> ()
func.func @main(%q: !query, %kv: !key, %positions: !places, %sequences: !places) -> !query {
  %keys = "scaledmm.state.load"() {name = "keys"} : () -> !cache
  %values = "scaledmm.state.load"() {name = "values"} : () -> !cache
  %none = torch.constant.none
  %context = torch.constant.int 8
  %scaling = torch.constant.float 0.25
  %0 = torch.operator "torch.scaledmm.attend"(%q, %kv, %kv, %positions, %sequences, %keys, %values, %none, %none, %none, %none, %context, %context, %scaling, %none)
    : (!query, !key, !key, !places, !places, !cache, !cache, !torch.none, !torch.none, !torch.none, !torch.none, !torch.int, !torch.int, !torch.float, !torch.none) -> !query
  return %0 : !query
}
