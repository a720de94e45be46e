// These calls verify, and the next pass refuses them.
// RUN: scaledmm-opt %s --verify-calls --split-input-file
// RUN: scaledmm-opt %s --describe-grouped-calls --split-input-file --verify-diagnostics

func.func @fp4_by_fp8(%a: !torch.vtensor<[8,64],f4E2M1FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[264,4],f8E8M0FNU>, %scale_b0: !torch.vtensor<[2,512],f8E8M0FNU>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[264,4],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U1: a is FP4 and b is FP8}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f4E2M1FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @fp4_by_rows(%a: !torch.vtensor<[8,64],f4E2M1FN>, %b: !torch.vtensor<[2,64,16],f4E2M1FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{U2: RowWise takes FP8 operands, but these are FP4}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_1, %ints, %scale_b, %ints_1, %ints, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f4E2M1FN>, !torch.vtensor<[2,64,16],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @contraction(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %ints_0_1 = torch.prim.ListConstruct %int0, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U3: contraction_dim is [0, 1], which PyTorch's kernels ignore}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_1, %ints, %scale_b, %ints_1, %ints, %offs, %none, %none, %ints_0_1, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @swizzled_rows(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U7: RowWise scales have no layout SWIZZLE_32_4_4 here}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_1, %ints_1, %scale_b, %ints_1, %ints_1, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @unswizzled_blocks(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[264,4],f8E8M0FNU>, %scale_b0: !torch.vtensor<[2,512],f8E8M0FNU>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[264,4],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,512],f8E8M0FNU>) -> !torch.list<vtensor>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{U7: swizzle_b is NO_SWIZZLE, but PyTorch's grouped kernels read every block scale as SWIZZLE_32_4_4}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @not_literal(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>, %dims: !torch.list<int>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{U9: only literals can be verified, and the IR has none for contraction_dim}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_1, %ints, %scale_b, %ints_1, %ints, %offs, %none, %none, %dims, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @unranked_offsets(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<*,si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{U10: a kernel needs the rank and the dtype of offs}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<*,si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @dynamic_groups(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[?,64,16],bf16>, %offs: !torch.vtensor<[?],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{U10: the number of groups is dynamic}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[?,64,16],bf16>, !torch.vtensor<[?],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @dynamic_k(%a: !torch.vtensor<[8,?],bf16>, %b: !torch.vtensor<[2,?,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{U10: K is dynamic, which it may be only where the offsets cut it}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,?],bf16>, !torch.vtensor<[2,?,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}
