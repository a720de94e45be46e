// RUN: scaledmm-opt %s --describe-calls --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @b_is_transposed
// CHECK-SAME: (%[[A:.*]]: !torch.vtensor<[32,64],f8E4M3FN>, %[[B:.*]]: !torch.vtensor<[64,48],f8E4M3FN>, %[[SA:.*]]: !torch.vtensor<[],f32>, %[[SB:.*]]: !torch.vtensor<[],f32>)
// CHECK-NEXT: %[[BT:.*]] = torch.aten.t %[[B]]
// CHECK-NEXT: "scaledmm.matmul"(%[[A]], %[[SA]], %[[BT]], %[[SB]])
func.func @b_is_transposed(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

// CHECK-LABEL: func.func @fp4_doubles_k
// CHECK: "scaledmm.matmul"
// CHECK-SAME: k = 256 : i64, m = 128 : i64, n = 128 : i64
func.func @fp4_doubles_k(%a: !torch.vtensor<[128,128],f4E2M1FN>, %b: !torch.vtensor<[128,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[1024],f8E8M0FNU>, %scale_b0: !torch.vtensor<[1024],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1024],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1024],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f4E2M1FN>, !torch.vtensor<[128,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

// CHECK-LABEL: func.func @k_from_one_operand
// CHECK: "scaledmm.matmul"
// CHECK-SAME: k = 64 : i64, n = 48 : i64
func.func @k_from_one_operand(%a: !torch.vtensor<[?,?],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[?,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[?,?],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,48],bf16>
  return %0 : !torch.vtensor<[?,48],bf16>
}

// -----

// CHECK-LABEL: func.func @no_bias_at_k_0
// CHECK: "scaledmm.matmul"
// CHECK-NOT: bias =
// CHECK: return
func.func @no_bias_at_k_0(%a: !torch.vtensor<[16,0],f8E4M3FN>, %b: !torch.vtensor<[0,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[32],f32>) -> !torch.vtensor<[16,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[16,0],f8E4M3FN>, !torch.vtensor<[0,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[32],f32>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[16,32],bf16>
  return %0 : !torch.vtensor<[16,32],bf16>
}

// -----

// CHECK-LABEL: func.func @result_type_is_inferred
// CHECK-SAME: -> !torch.vtensor<[16,16],f8E5M2>
// CHECK: %[[Y:.*]] = "scaledmm.matmul"
// CHECK-NEXT: return %[[Y]]
func.func @result_type_is_inferred(%a: !torch.vtensor<[16,32],f8E5M2>, %b: !torch.vtensor<[32,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<*,unk> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %none, %ints, %false : !torch.vtensor<[16,32],f8E5M2>, !torch.vtensor<[32,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.list<int>, !torch.bool -> !torch.vtensor<*,unk>
  return %0 : !torch.vtensor<*,unk>
}

// -----

// CHECK-LABEL: func.func @open_size_is_checked_at_run_time
// CHECK: torch.aten.size.int %arg2, %int1
// CHECK: cf.assert
// CHECK-SAME: R9: scale_a must be [M, 1] = [32, 1]
func.func @open_size_is_checked_at_run_time(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,?],f32>, %scale_b0: !torch.vtensor<[1,48],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,?],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,48],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

// CHECK-LABEL: func.func @derefined_bias
// CHECK: "scaledmm.matmul"
// CHECK-SAME: bias = "bfloat16"
func.func @derefined_bias(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,1],f32>, %scale_b0: !torch.vtensor<[1,48],f32>, %bias: !torch.vtensor<[48],bf16>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,1],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,48],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints_1_0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %optional = torch.derefine %bias : !torch.vtensor<[48],bf16> to !torch.optional<vtensor>
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %optional, %int15, %ints_1_0, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.optional<vtensor>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}
