// RUN: scaledmm-opt %s --upgrade-legacy-calls --describe-calls --absorb-quantisers --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @absorbed
// CHECK-SAME: (%[[X:[a-z0-9]+]]:
// CHECK-NOT: torch.operator
// CHECK: "scaledmm.matmul"(%[[X]], {{.*}}quantiser = {rule = "torchao.fp8_row", source = "bfloat16"}
func.func @absorbed(%x: !torch.vtensor<[4,32],bf16>, %b: !torch.vtensor<[32,16],f8E4M3FN>, %sb: !torch.vtensor<[1,16],f32>) -> !torch.vtensor<[4,16],f32> {
  %rule = torch.constant.str "torchao.fp8_row"
  %none = torch.constant.none
  %f32 = torch.constant.int 6
  %false = torch.constant.bool false
  %q:2 = torch.operator "torch.scaledmm.quantise"(%x, %rule, %none) : (!torch.vtensor<[4,32],bf16>, !torch.str, !torch.none) -> (!torch.vtensor<[4,32],f8E4M3FN>, !torch.vtensor<[4,1],f32>)
  %0 = torch.aten._scaled_mm %q#0, %b, %q#1, %sb, %none, %none, %f32, %false : !torch.vtensor<[4,32],f8E4M3FN>, !torch.vtensor<[32,16],f8E4M3FN>, !torch.vtensor<[4,1],f32>, !torch.vtensor<[1,16],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,16],f32>
  return %0 : !torch.vtensor<[4,16],f32>
}

// -----

// The call takes other scales than the quantiser's.
// CHECK-LABEL: func.func @kept
// CHECK: torch.operator "torch.scaledmm.quantise"
// CHECK-NOT: quantiser =
func.func @kept(%x: !torch.vtensor<[4,32],bf16>, %sa: !torch.vtensor<[4,1],f32>, %b: !torch.vtensor<[32,16],f8E4M3FN>, %sb: !torch.vtensor<[1,16],f32>) -> !torch.vtensor<[4,16],f32> {
  %rule = torch.constant.str "torchao.fp8_row"
  %none = torch.constant.none
  %f32 = torch.constant.int 6
  %false = torch.constant.bool false
  %q:2 = torch.operator "torch.scaledmm.quantise"(%x, %rule, %none) : (!torch.vtensor<[4,32],bf16>, !torch.str, !torch.none) -> (!torch.vtensor<[4,32],f8E4M3FN>, !torch.vtensor<[4,1],f32>)
  %0 = torch.aten._scaled_mm %q#0, %b, %sa, %sb, %none, %none, %f32, %false : !torch.vtensor<[4,32],f8E4M3FN>, !torch.vtensor<[32,16],f8E4M3FN>, !torch.vtensor<[4,1],f32>, !torch.vtensor<[1,16],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,16],f32>
  return %0 : !torch.vtensor<[4,16],f32>
}
