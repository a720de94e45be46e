// RUN: scaledmm-opt %s --legalise --split-input-file | FileCheck %s

// A narrow float that is only moved is bytes throughout.
// CHECK-LABEL: func.func @moved(%{{.*}}: !torch.vtensor<[4,8],ui8>) -> !torch.vtensor<[8,4],ui8>
// CHECK-NEXT: torch.aten.t
func.func @moved(%x: !torch.vtensor<[4,8],f8E4M3FN>) -> !torch.vtensor<[8,4],f8E4M3FN> {
  %0 = torch.aten.t %x : !torch.vtensor<[4,8],f8E4M3FN> -> !torch.vtensor<[8,4],f8E4M3FN>
  return %0 : !torch.vtensor<[8,4],f8E4M3FN>
}

// -----

// A cast is integer arithmetic, and only the division that feeds it keeps subnormals.
// CHECK-LABEL: func.func @quantised
// CHECK-NOT: math.fma
// CHECK: arith.divf
// CHECK: %[[WIDE:.*]] = torch_c.from_builtin_tensor
// CHECK: math.fma
// CHECK-NOT: arith.truncf
// CHECK: arith.trunci %{{.*}} : i32 to i8
// CHECK: return %[[WIDE]], %{{.*}} : !torch.vtensor<[4],f32>, !torch.vtensor<[4],ui8>
func.func @quantised(%x: !torch.vtensor<[4],f32>, %s: !torch.vtensor<[],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f8E4M3FN>) {
  %0 = torch.aten.div.Tensor %x, %s : !torch.vtensor<[4],f32>, !torch.vtensor<[],f32> -> !torch.vtensor<[4],f32>
  %1 = torch.aten.div.Tensor %x, %s : !torch.vtensor<[4],f32>, !torch.vtensor<[],f32> -> !torch.vtensor<[4],f32>
  %e4m3 = torch.constant.int 24
  %2 = torch.prims.convert_element_type %1, %e4m3 : !torch.vtensor<[4],f32>, !torch.int -> !torch.vtensor<[4],f8E4M3FN>
  return %0, %2 : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f8E4M3FN>
}

// -----

// A 16-bit operation computes in float32 and rounds once.
// CHECK-LABEL: func.func @widened
// CHECK: math.exp %{{.*}} : f32
// CHECK: arith.bitcast %{{.*}} : i16 to bf16
func.func @widened(%x: !torch.vtensor<[?],bf16>) -> !torch.vtensor<[?],bf16> {
  %0 = torch.aten.silu %x : !torch.vtensor<[?],bf16> -> !torch.vtensor<[?],bf16>
  return %0 : !torch.vtensor<[?],bf16>
}

// -----

// CHECK-LABEL: func.func @unsigned
// CHECK: arith.extui %{{.*}} : i8 to i32
// CHECK: arith.cmpi eq
func.func @unsigned(%x: !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],i1> {
  %top = torch.constant.int 255
  %0 = torch.aten.eq.Scalar %x, %top : !torch.vtensor<[4],ui8>, !torch.int -> !torch.vtensor<[4],i1>
  return %0 : !torch.vtensor<[4],i1>
}
