// RUN: scaledmm-opt %s --protect-inputs | FileCheck %s --check-prefix PROTECTED
// RUN: scaledmm-opt %s --add-decode-entry | FileCheck %s --check-prefix DECODE

// PROTECTED: %[[INPUT:.*]] = torch_c.to_builtin_tensor %arg0
// PROTECTED: "util.optimization_barrier"(%[[INPUT]])

// Each function gets a form, under a name that is free.
// DECODE: func.func @decode_(%arg0: !torch.vtensor<[1,4],f32>)
// DECODE: func.func @main(%arg0: !torch.vtensor<[?,4],f32>)
func.func @main(%x: !torch.vtensor<[?,4],f32>) -> !torch.vtensor<[?,4],f32> {
  return %x : !torch.vtensor<[?,4],f32>
}

// PROTECTED-LABEL: func.func @decode(
// PROTECTED: "util.optimization_barrier"
// DECODE: func.func @decode_decode(%arg0: !torch.vtensor<[1],f32>)
// DECODE: func.func @decode(%arg0: !torch.vtensor<[?],f32>)
func.func @decode(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  return %x : !torch.vtensor<[?],f32>
}
