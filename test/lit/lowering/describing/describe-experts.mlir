// RUN: scaledmm-opt %s --describe-experts | FileCheck %s

// CHECK-LABEL: func.func @quantising_each_experts_rows
// CHECK-SAME: (%[[X:[a-z0-9]+]]: {{[^%]*}}%[[W:[a-z0-9]+]]: {{[^%]*}}%[[ENDS:[a-z0-9]+]]: {{[^%]*}}%[[S:[a-z0-9]+]]:
// CHECK: "scaledmm.grouped_matmul"(%[[X]], %[[W]], %[[S]], %[[ENDS]])
// CHECK-SAME: groups = 3
// CHECK-SAME: quantiser = {rule = "torchao.fp8_row", source = "bfloat16"}
// CHECK-SAME: k = 32 : i64, n = 16
func.func @quantising_each_experts_rows(%x: !torch.vtensor<[?,32],bf16>, %w: !torch.vtensor<[3,16,32],f8E4M3FN>, %ends: !torch.vtensor<[3],si32>, %s: !torch.vtensor<[3,16,1],f32>) -> !torch.vtensor<[?,16],bf16> {
  %rule = torch.constant.str "torchao.fp8_row"
  %none = torch.constant.none
  %one = torch.constant.int 1
  %0 = torch.operator "torch.scaledmm.experts"(%x, %w, %ends, %s, %none, %none, %one, %none, %rule, %none, %none) : (!torch.vtensor<[?,32],bf16>, !torch.vtensor<[3,16,32],f8E4M3FN>, !torch.vtensor<[3],si32>, !torch.vtensor<[3,16,1],f32>, !torch.none, !torch.none, !torch.int, !torch.none, !torch.str, !torch.none, !torch.none) -> !torch.vtensor<[?,16],bf16>
  return %0 : !torch.vtensor<[?,16],bf16>
}
