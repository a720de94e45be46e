// RUN: scaledmm-opt %s --hoist-literals --bind-weights --split-input-file --verify-diagnostics | FileCheck %s

// Both functions use one global, and the declaration goes.
// CHECK: "util.global"() {is_mutable, sym_name = "[[NAME:[a-z_0-9]+]]"
// CHECK-NOT: scaledmm.state
// CHECK-LABEL: func.func @write
// CHECK: "util.global.store"({{.*}}) {global = @[[NAME]]}
// CHECK-LABEL: func.func @read
// CHECK: "util.global.load"() {global = @[[NAME]]}
!t = !torch.vtensor<[2],f32>
"scaledmm.state"() {name = "literal_0", type = !t} : () -> ()
func.func @write(%x: !t) {
  %first = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !t
  "scaledmm.state.store"(%x) {name = "literal_0"} : (!t) -> ()
  return
}
func.func @read() -> !t {
  %0 = "scaledmm.state.load"() {name = "literal_0"} : () -> !t
  return %0 : !t
}

// -----

!t = !torch.vtensor<[2],f32>
func.func @main(%x: !t) {
  %first = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !t
  // expected-error @+1 {{'literal_0' is not declared as scaledmm.state.store uses it}}
  "scaledmm.state.store"(%x) {name = "literal_0"} : (!t) -> ()
  return
}
