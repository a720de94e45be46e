// These calls verify, and the next pass refuses them.
// RUN: scaledmm-opt %s --verify-calls --split-input-file
// RUN: scaledmm-opt %s --describe-calls --split-input-file --verify-diagnostics

func.func @mixed_fp4_fp8_same_stored_k(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U1: a is FP4 and b is FP8, which no PyTorch kernel multiplies}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @fp8_block_1x16(%a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[1024],f8E4M3FN>, %scale_b0: !torch.vtensor<[1024],f8E4M3FN>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1024],f8E4M3FN>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %ints_2 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1024],f8E4M3FN>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U2: BlockWise1x16 takes FP4 operands, but these are FP8}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_2, %ints_1, %scale_b, %ints_2, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @contraction_dim_1_1(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[48,64],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,64],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %int1 = torch.constant.int 1
  %ints_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U3: contraction_dim is [1, 1], which PyTorch's kernels ignore; transpose the operands instead}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints_1_1, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[48,64],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,64],bf16>
  return %0 : !torch.vtensor<[32,64],bf16>
}

// -----

func.func @rowwise_scale_b_column(%a: !torch.vtensor<[32,48],f8E4M3FN>, %b: !torch.vtensor<[48,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,1],f32>, %scale_b0: !torch.vtensor<[48,1],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,1],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[48,1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U4: scale_b is [48, 1], which PyTorch's kernels read differently; reshape it to [1, N]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,48],f8E4M3FN>, !torch.vtensor<[48,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @bias_column(%a: !torch.vtensor<[48,32],f8E4M3FN>, %b: !torch.vtensor<[32,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[48,1],bf16>) -> !torch.vtensor<[48,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U5: the bias is [48, 1], which PyTorch's kernels read differently; reshape it to [N]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[48,32],f8E4M3FN>, !torch.vtensor<[32,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[48,1],bf16>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[48,48],bf16>
  return %0 : !torch.vtensor<[48,48],bf16>
}

// -----

func.func @bias_int32(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[48],si32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U5: the bias is int32; convert it to float32, bfloat16 or float16}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[48],si32>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @fp4_result_by_default(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],f4E2M1FN> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U6: the result is float4_e2m1fn_x2; set out_dtype}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %none, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],f4E2M1FN>
  return %0 : !torch.vtensor<[128,128],f4E2M1FN>
}

// -----

func.func @rowwise_swizzled(%a: !torch.vtensor<[128,64],f8E4M3FN>, %b: !torch.vtensor<[64,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[128,1],f32>, %scale_b0: !torch.vtensor<[1,128],f32>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[128,1],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,128],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U7: RowWise scales have no layout SWIZZLE_32_4_4 here; pass NO_SWIZZLE}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_1, %scale_b, %ints_1, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f8E4M3FN>, !torch.vtensor<[64,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @e8m0_scales_of_128_blocks(%a: !torch.vtensor<[64,384],f8E4M3FN>, %b: !torch.vtensor<[384,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[256],f8E8M0FNU>, %scale_b0: !torch.vtensor<[128],f8E8M0FNU>) -> !torch.vtensor<[64,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[256],f8E8M0FNU>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[128],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U7: BlockWise1x128 with SWIZZLE_MN_K4 is taken only from an exported program}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_3, %scale_b, %ints_4, %ints_3, %none, %int15, %ints, %false : !torch.vtensor<[64,384],f8E4M3FN>, !torch.vtensor<[384,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,32],bf16>
  return %0 : !torch.vtensor<[64,32],bf16>
}

// -----

func.func @swizzle_128(%a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[7],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[7],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U7: the layout of SWIZZLE_128 is not known}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_4, %scale_b, %ints_3, %ints_4, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @list_from_an_argument(%ints_1: !torch.list<int>, %a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U9: only literals can be verified, and the IR has none for swizzle_a, swizzle_b}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @entry_from_an_argument(%int3: !torch.int, %a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U9: only literals can be verified, and the IR has none for recipe_a, recipe_b}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @list_that_is_changed(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  %longer = torch.aten.append.t %ints, %int0 : !torch.list<int>, !torch.int -> !torch.list<int>
  // expected-error @below {{U9: only literals can be verified, and the IR has none for contraction_dim}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @out_dtype_from_an_argument(%int15: !torch.int, %a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U9: only literals can be verified, and the IR has none for out_dtype}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @optional_bias(%bias: !torch.optional<vtensor>, %a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U9: only literals can be verified, and the IR has none for bias}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.optional<vtensor>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @unranked_operand(%a: !torch.vtensor<*,f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[?,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U10: a kernel needs the rank of a, which its type lacks}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<*,f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,48],bf16>
  return %0 : !torch.vtensor<[?,48],bf16>
}

// -----

func.func @unknown_dtype(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],unk>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],unk>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U10: a kernel needs the dtype of scale_b, which its type lacks}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @mutable_tensor(%a: !torch.tensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{U10: the call has a !torch.tensor, which may change in place}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.tensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @older_op_as_it_is(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{U11: _scaled_mm has to be rewritten as _scaled_mm_v2 first}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}
