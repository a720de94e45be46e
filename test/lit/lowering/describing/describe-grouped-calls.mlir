// RUN: scaledmm-opt %s --describe-grouped-calls --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @along_m
// CHECK: "scaledmm.grouped_matmul"
// CHECK-SAME: checks_offsets = true, cut = "M", groups = 2
// CHECK-SAME: layout = "32_4_4"
// CHECK-SAME: k = 64 : i64, m = 8 : i64, n = 16
func.func @along_m(%a: !torch.vtensor<[8,32],f4E2M1FN>, %b: !torch.vtensor<[2,32,16],f4E2M1FN>, %scale_a0: !torch.vtensor<[264,4],f8E4M3FN>, %scale_a1: !torch.vtensor<[2],f32>, %scale_b0: !torch.vtensor<[2,512],f8E4M3FN>, %scale_b1: !torch.vtensor<[2],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[264,4],f8E4M3FN>, !torch.vtensor<[2],f32>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0, %scale_b1 : (!torch.vtensor<[2,512],f8E4M3FN>, !torch.vtensor<[2],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_2_0, %ints_1, %scale_b, %ints_2_0, %ints_1, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,32],f4E2M1FN>, !torch.vtensor<[2,32,16],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

// CHECK-LABEL: func.func @along_n_swaps_the_operands
// CHECK: %[[SWAPPED:.+]] = "scaledmm.grouped_matmul"
// CHECK-SAME: cut = "N"
// CHECK-SAME: m = 16 : i64, n = 8
// CHECK: torch.aten.t %[[SWAPPED]]
func.func @along_n_swaps_the_operands(%a: !torch.vtensor<[2,8,64],bf16>, %b: !torch.vtensor<[64,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[2,8,64],bf16>, !torch.vtensor<[64,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

// CHECK-LABEL: func.func @along_a_dynamic_k
// CHECK: "scaledmm.grouped_matmul"
// CHECK-SAME: cut = "K"
// CHECK-SAME: dynamic_k = true
func.func @along_a_dynamic_k(%a: !torch.vtensor<[8,?],bf16>, %b: !torch.vtensor<[?,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[2,8,16],bf16> {
  %none = torch.constant.none
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,?],bf16>, !torch.vtensor<[?,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[2,8,16],bf16>
  return %0 : !torch.vtensor<[2,8,16],bf16>
}

// -----

// CHECK-LABEL: func.func @a_batch_is_equal_groups
// CHECK: "scaledmm.grouped_matmul"
// CHECK-SAME: {cut = "none", groups = 2
// CHECK-SAME: m = 16 : i64
func.func @a_batch_is_equal_groups(%a: !torch.vtensor<[2,8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>) -> !torch.vtensor<[2,8,16],bf16> {
  %none = torch.constant.none
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %none, %none, %none) : (!torch.vtensor<[2,8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.none, !torch.none, !torch.none) -> !torch.vtensor<[2,8,16],bf16>
  return %0 : !torch.vtensor<[2,8,16],bf16>
}
