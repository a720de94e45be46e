// torch-mlir's own verifier refuses these valid calls, for their empty swizzle lists.
// RUN: scaledmm-opt %s --verify-calls --split-input-file | FileCheck %s
// RUN: scaledmm-opt %s --split-input-file --mlir-print-op-generic | scaledmm-opt --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @custom
// CHECK: = torch.aten._scaled_mm_v2 %arg0, %arg1
func.func @custom(%a: !torch.vtensor<[15,16],f8E4M3FN>, %b: !torch.vtensor<[16,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[1],f32>, %scale_b0: !torch.vtensor<[1],f32>) -> !torch.vtensor<[15,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints, %scale_b, %ints_0, %ints, %none, %int15, %ints, %false : !torch.vtensor<[15,16],f8E4M3FN>, !torch.vtensor<[16,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[15,32],bf16>
  return %0 : !torch.vtensor<[15,32],bf16>
}

// -----

// CHECK-LABEL: func.func @generic
// CHECK: = torch.aten._scaled_mm_v2 %arg0, %arg1
func.func @generic(%a: !torch.vtensor<[15,16],f8E4M3FN>, %b: !torch.vtensor<[16,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[1],f32>, %scale_b0: !torch.vtensor<[1],f32>) -> !torch.vtensor<[15,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = "torch.aten._scaled_mm_v2"(%a, %b, %scale_a, %ints_0, %ints, %scale_b, %ints_0, %ints, %none, %int15, %ints, %false) : (!torch.vtensor<[15,16],f8E4M3FN>, !torch.vtensor<[16,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool) -> !torch.vtensor<[15,32],bf16>
  return %0 : !torch.vtensor<[15,32],bf16>
}

// -----

// CHECK-LABEL: func.func @opaque
// CHECK: = torch.aten._scaled_mm_v2 %arg0, %arg1
func.func @opaque(%a: !torch.vtensor<[15,16],f8E4M3FN>, %b: !torch.vtensor<[16,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[1],f32>, %scale_b0: !torch.vtensor<[1],f32>) -> !torch.vtensor<[15,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.operator "torch.aten._scaled_mm_v2"(%a, %b, %scale_a, %ints_0, %ints, %scale_b, %ints_0, %ints, %none, %int15, %ints, %false) : (!torch.vtensor<[15,16],f8E4M3FN>, !torch.vtensor<[16,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool) -> !torch.vtensor<[15,32],bf16>
  return %0 : !torch.vtensor<[15,32],bf16>
}

// -----

// CHECK-LABEL: func.func @lines_comments_and_attributes
// CHECK: = torch.aten._scaled_mm_v2 %arg0, %arg1
// CHECK-SAME: {note = {text = "a // b -> c: {d}"}}
func.func @lines_comments_and_attributes(%a: !torch.vtensor<[15,16],f8E4M3FN>, %b: !torch.vtensor<[16,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[1],f32>, %scale_b0: !torch.vtensor<[1],f32>) -> !torch.vtensor<[15,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b,  // types: after -> these
    %scale_a, %ints_0, %ints, %scale_b, %ints_0, %ints, %none, %int15, %ints, %false {note = {text = "a // b -> c: {d}"}}
    : !torch.vtensor<[15,16],f8E4M3FN>, !torch.vtensor<[16,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[15,32],bf16>
  return %0 : !torch.vtensor<[15,32],bf16>
}
