// RUN: scaledmm-opt %s --name-entry-point --read-signature --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: func.func @main(
func.func @forward(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

// expected-error @unknown {{input_0 is f32; @main must take and return tensors of known rank and dtype}}
func.func @forward(%x: f32) -> f32 {
  return %x : f32
}

// -----

// CHECK: func.func private @part(
// CHECK: func.func @encode(
// CHECK: func.func @decode(
func.func @part(%x: f32) {
  return
}
func.func @encode() {
  %x = arith.constant 1.0 : f32
  call @part(%x) : (f32) -> ()
  return
}
func.func @decode() {
  return
}

// -----

// expected-error @unknown {{the module has no public function}}
func.func private @forward() {
  return
}
