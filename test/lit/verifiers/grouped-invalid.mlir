// RUN: scaledmm-opt %s --verify-calls --split-input-file --verify-diagnostics

func.func @rank(%a: !torch.vtensor<[1,1,8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R1: a must be a matrix or a stack of them, but it is [1, 1, 8, 64]}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[1,1,8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @not_quantised(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R2: a must be of an FP8 or FP4 type, but it is bfloat16; quantise it first}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,16],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @unscaled_types(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R2: a and b must both be float32, bfloat16 or float16, but they are bfloat16 and float8_e4m3fn}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @b_not_transposed(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,16,64],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,64],bf16> {
  %none = torch.constant.none
  // expected-error @below {{64 against 16. b fits as [N, K]; pass b.transpose(-2, -1)}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,16,64],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,64],bf16>
  return %0 : !torch.vtensor<[8,64],bf16>
}

// -----

func.func @a_scale_too_many(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_a1: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[8],f32>, !torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R4: scale_a must have one tensor for each entry of recipe_a}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_1, %ints, %scale_b, %ints_1, %ints, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @tensor_wise(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[8],f32>, %scale_b0: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[8],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,16],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R5: recipe_a = [TensorWise] and recipe_b = [TensorWise] are not a pair that a grouped matmul has}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_0, %ints, %scale_b, %ints_0, %ints, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @blocks_in_a_batch(%a: !torch.vtensor<[2,8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a0: !torch.vtensor<[264,4],f8E8M0FNU>, %scale_b0: !torch.vtensor<[2,512],f8E8M0FNU>) -> !torch.vtensor<[2,8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[264,4],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R5: [G, M, K] by [G, K, N] takes only RowWise scales}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %none, %none, %ints, %false) : (!torch.vtensor<[2,8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[2,8,16],bf16>
  return %0 : !torch.vtensor<[2,8,16],bf16>
}

// -----

func.func @scale_type(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[2,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_b must be float32 for RowWise, but it is bfloat16}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @one_global_scale(%a: !torch.vtensor<[8,32],f4E2M1FN>, %b: !torch.vtensor<[2,32,16],f4E2M1FN>, %scale_a0: !torch.vtensor<[264,4],f8E4M3FN>, %scale_a1: !torch.vtensor<[1],f32>, %scale_b0: !torch.vtensor<[2,512],f8E4M3FN>, %scale_b1: !torch.vtensor<[2],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0, %scale_a1 : (!torch.vtensor<[264,4],f8E4M3FN>, !torch.vtensor<[1],f32>) -> !torch.list<vtensor>
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %ints_2_0 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0, %scale_b1 : (!torch.vtensor<[2,512],f8E4M3FN>, !torch.vtensor<[2],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R8: scale_a[1] must be [G] = [2], a global scale for each group, but it is [1]}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm_v2"(%a, %b, %scale_a, %ints_2_0, %ints_1, %scale_b, %ints_2_0, %ints_1, %offs, %none, %none, %ints, %false) : (!torch.vtensor<[8,32],f4E2M1FN>, !torch.vtensor<[2,32,16],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @row_scales_as_a_column(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8,1],f32>, %scale_b: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [8, 1], but RowWise for [M, K] by [G, K, N] needs [M] = [8]. Drop its axes of size 1}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8,1],f32>, !torch.vtensor<[2,16],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @row_scales_of_one_expert(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_b is [16], but RowWise for [M, K] by [G, K, N] needs [G, N] = [2, 16]}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[16],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @row_scales_along_k(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[32],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[2,8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [8], but RowWise for [M, K] by [K, N] needs [G * M] = [16]}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[32],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[2,8,16],bf16>
  return %0 : !torch.vtensor<[2,8,16],bf16>
}

// -----

func.func @flat_block_scales(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[1024],f8E8M0FNU>, %scale_b: !torch.vtensor<[2,512],f8E8M0FNU>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [1024], but BlockWise1x32 for [M, K] by [G, K, N] needs a matrix of at least M rows (M = 8)}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[1024],f8E8M0FNU>, !torch.vtensor<[2,512],f8E8M0FNU>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @unpadded_block_scales(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[264,4],f8E8M0FNU>, %scale_b: !torch.vtensor<[2,32],f8E8M0FNU>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{needs [G, round_up(N, 128) * round_up(ceil(K / 32), 4)] = [2, 512] (N = 16, K = 64)}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[264,4],f8E8M0FNU>, !torch.vtensor<[2,32],f8E8M0FNU>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @bias(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2],si32>, %bias: !torch.vtensor<[16],bf16>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R10: PyTorch's grouped matmuls take no bias}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %bias, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2],si32>, !torch.vtensor<[16],bf16>, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @scale_result(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>, %scale_result: !torch.vtensor<[1],f32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  // expected-error @below {{R10: PyTorch's grouped matmuls take no scale_result}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %scale_result, %none, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,16],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.vtensor<[1],f32>, !torch.none, !torch.bool) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @out_dtype(%a: !torch.vtensor<[8,64],f8E4M3FN>, %b: !torch.vtensor<[2,64,16],f8E4M3FN>, %scale_a: !torch.vtensor<[8],f32>, %scale_b: !torch.vtensor<[2,16],f32>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],f32> {
  %none = torch.constant.none
  %int6 = torch.constant.int 6
  %false = torch.constant.bool false
  // expected-error @below {{R11: out_dtype must be bfloat16, but it is float32}}
  %0 = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %scale_a, %scale_b, %offs, %none, %none, %int6, %false) : (!torch.vtensor<[8,64],f8E4M3FN>, !torch.vtensor<[2,64,16],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,16],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.int, !torch.bool) -> !torch.vtensor<[8,16],f32>
  return %0 : !torch.vtensor<[8,16],f32>
}

// -----

func.func @result_element(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],f32> {
  %none = torch.constant.none
  // expected-error @below {{R11: the result must be bfloat16, but its type says float32}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],f32>
  return %0 : !torch.vtensor<[8,16],f32>
}

// -----

func.func @result_shape(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[64,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R11: the result must be [G, M, N] = [2, 8, 16], but its type says [8, 16]}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[64,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @offsets_in_a_batch(%a: !torch.vtensor<[2,8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2],si32>) -> !torch.vtensor<[2,8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R12: [G, M, K] by [G, K, N] is a batch, which takes no offs}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[2,8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[2,8,16],bf16>
  return %0 : !torch.vtensor<[2,8,16],bf16>
}

// -----

func.func @no_offsets(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R12: [M, K] by [G, K, N] needs offs, the end of each group along M}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %none, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.none, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @int64_offsets(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2],si64>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R12: offs must be int32, but it is int64}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2],si64>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @offsets_as_a_matrix(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[2,1],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R12: offs must be a vector, but it is [2, 1]}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[2,1],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}

// -----

func.func @leading_zero(%a: !torch.vtensor<[8,64],bf16>, %b: !torch.vtensor<[2,64,16],bf16>, %offs: !torch.vtensor<[3],si32>) -> !torch.vtensor<[8,16],bf16> {
  %none = torch.constant.none
  // expected-error @below {{R12: the numbers of groups must be equal, but b has 2 and offs has 3. offs holds only each group's end}}
  %0 = torch.operator "torch.aten._grouped_mm"(%a, %b, %offs, %none, %none) : (!torch.vtensor<[8,64],bf16>, !torch.vtensor<[2,64,16],bf16>, !torch.vtensor<[3],si32>, !torch.none, !torch.none) -> !torch.vtensor<[8,16],bf16>
  return %0 : !torch.vtensor<[8,16],bf16>
}
