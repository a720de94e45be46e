// RUN: scaledmm-opt %s --verify-calls --split-input-file --verify-diagnostics

func.func @a_rank_3(%a: !torch.vtensor<[2,64,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[2,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R1: a must be a matrix, but it is [2, 64, 64]; flatten its leading sizes into M}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[2,64,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[2,48],bf16>
  return %0 : !torch.vtensor<[2,48],bf16>
}

// -----

func.func @a_bfloat16(%a: !torch.vtensor<[32,64],bf16>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R2: a must be of an FP8 or FP4 type, but it is bfloat16; quantise it first}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],bf16>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @b_uint8(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],ui8>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R2: b must be of an FP8 or FP4 type, but it is uint8; view the bytes as the type that they hold}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],ui8>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @a_e8m0(%a: !torch.vtensor<[32,64],f8E8M0FNU>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R2: a must be of an FP8 or FP4 type, but it is float8_e8m0fnu, which is a type for scales}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E8M0FNU>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @contraction_dim_out_of_range(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %int2 = torch.constant.int 2
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R3: contraction_dim must be empty or two axes from -2 to 1, but it is [2, 0]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints_2_0, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @b_not_transposed(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[48,64],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,64],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R3: the contracted sizes must be equal, but a is [32, 64] and b is [48, 64]: 64 against 48. b fits as [N, K]; pass b.t()}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[48,64],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,64],bf16>
  return %0 : !torch.vtensor<[32,64],bf16>
}

// -----

func.func @mixed_fp4_fp8_same_logical_k(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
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
  // expected-error @below {{64 against 128. Sizes are compared as stored, an FP4 pair as one element}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @scale_list_empty(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct : () -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R4: scale_a must have one tensor for each entry of recipe_a, which has 1, but it has 0}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @all_lists_empty(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct : () -> !torch.list<vtensor>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct : () -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R5: recipe_a = [] and recipe_b = [] are not a pair that PyTorch has. recipe_a must be [TensorWise] or}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints, %ints, %scale_b, %ints, %ints, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @block_128x128_128x128(%a: !torch.vtensor<[128,512],f8E4M3FN>, %b: !torch.vtensor<[512,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[4,1],f32>, %scale_b0: !torch.vtensor<[4,1],f32>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[4,1],f32>) -> !torch.list<vtensor>
  %int5 = torch.constant.int 5
  %ints_5 = torch.prim.ListConstruct %int5 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[4,1],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{With this recipe_a, recipe_b must be [BlockWise1x128]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_5, %ints_0, %scale_b, %ints_5, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[128,512],f8E4M3FN>, !torch.vtensor<[512,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @two_level_short_swizzle(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[1024],f8E4M3FN>, %scale_a1: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[1024],f8E4M3FN>, %scale_b1: !torch.vtensor<[],f32>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0, %scale_b1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %ints_1_0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R6: swizzle_a must be empty or have one entry for each entry of recipe_a, which has 2, but it has 1; add NO_SWIZZLE for the global scale}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_2_0, %ints_1, %scale_b, %ints_2_0, %ints_1_0, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @swizzle_of_another_recipe(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[1024],f8E4M3FN>, %scale_b0: !torch.vtensor<[1024],f8E4M3FN>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1024],f8E4M3FN>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %ints_2 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1024],f8E4M3FN>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R6: swizzle_a is SWIZZLE_32_8, but BlockWise1x16 takes NO_SWIZZLE, SWIZZLE_32_4_4, SWIZZLE_128}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_2, %ints_2, %scale_b, %ints_2, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @swizzle_on_one_side(%a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R6: both sides must name one layout, but swizzle_a is SWIZZLE_32_4_4 and swizzle_b is NO_SWIZZLE; an empty list means NO_SWIZZLE}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @scales_as_bytes(%a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],ui8>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],ui8>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_a must be float8_e8m0fnu for BlockWise1x32, but it is uint8; view the bytes as float8_e8m0fnu}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @two_level_global_scale_float16(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[1024],f8E4M3FN>, %scale_a1: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[1024],f8E4M3FN>, %scale_b1: !torch.vtensor<[],f16>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1_0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0, %scale_b1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[],f16>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_b[1] must be float32 for TensorWise, but it is float16}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_2_0, %ints_1_0, %scale_b, %ints_2_0, %ints_1_0, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @two_level_global_scale_vector(%a: !torch.vtensor<[128,64],f4E2M1FN>, %b: !torch.vtensor<[64,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[1024],f8E4M3FN>, %scale_a1: !torch.vtensor<[128],f32>, %scale_b0: !torch.vtensor<[1024],f8E4M3FN>, %scale_b1: !torch.vtensor<[],f32>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[128],f32>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1_0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0, %scale_b1 : (!torch.vtensor<[1024],f8E4M3FN>, !torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R8: scale_a[1] must have one element for TensorWise, but it is [128]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_2_0, %ints_1_0, %scale_b, %ints_2_0, %ints_1_0, %none, %int15, %ints, %false : !torch.vtensor<[128,64],f4E2M1FN>, !torch.vtensor<[64,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @bias_wrong_size(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,1],f32>, %scale_b0: !torch.vtensor<[1,48],f32>, %bias: !torch.vtensor<[32],bf16>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,1],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,48],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R10: the bias must have N = 48 elements, but it is [32]. It has M elements}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[32],bf16>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @result_shape(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[48,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R11: the result must be [M, N] = [32, 48], but its type says [48, 32]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[48,32],bf16>
  return %0 : !torch.vtensor<[48,32],bf16>
}

// -----

func.func @result_dtype(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R11: the result must be float8_e4m3fn (out_dtype, or else the dtype of a), but its type says bfloat16}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %none, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @unranked_operands(%a: !torch.vtensor<*,f8E4M3FN>, %b: !torch.vtensor<*,f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E4M3FN>) -> !torch.vtensor<[?,?],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E4M3FN>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_b must be float8_e8m0fnu}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<*,f8E4M3FN>, !torch.vtensor<*,f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,?],bf16>
  return %0 : !torch.vtensor<[?,?],bf16>
}

// -----

func.func @one_list_is_not_literal(%ints_0: !torch.list<int>, %a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E4M3FN>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E4M3FN>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_b must be float8_e8m0fnu}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @every_fault_of_a_call(%a: !torch.vtensor<[32,64],bf16>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[3],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R2:}}
  // expected-error @below {{R10:}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %bias, %int15, %ints, %false : !torch.vtensor<[32,64],bf16>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[3],f32>, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

func.func @and_of_every_call(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[32,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R3:}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[32,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}
