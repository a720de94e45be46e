// RUN: scaledmm-opt %s --upgrade-legacy-calls --describe-calls --split-input-file --verify-diagnostics

func.func @scale_dtypes(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f8E8M0FNU>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R7: the scales of _scaled_mm must be both float32, both float8_e8m0fnu (MX) or both float8_e4m3fn (NVFP4), but scale_a is float32 and scale_b is float8_e8m0fnu}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}

// -----

func.func @l4_rows_of_the_newer_op(%a: !torch.vtensor<[4,640],f8E4M3FN>, %b: !torch.vtensor<[640,256],f8E4M3FN>, %scale_a: !torch.vtensor<[4,5],f32>, %scale_b: !torch.vtensor<[8,2],f32>) -> !torch.vtensor<[4,256],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R9: scales of [4, 5] and [8, 2] fit no recipe of _scaled_mm (M = 4, N = 256, K = 640). It takes: one element and one element for TensorWise; [4, 1] and [1, 256] for RowWise; [1, 5] and [5, 256] for BlockWise128x128/BlockWise1x128; [4, 5] and [5, 2] for BlockWise1x128/BlockWise128x128; [4, 5] and [5, 256] for BlockWise1x128}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,640],f8E4M3FN>, !torch.vtensor<[640,256],f8E4M3FN>, !torch.vtensor<[4,5],f32>, !torch.vtensor<[8,2],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,256],bf16>
  return %0 : !torch.vtensor<[4,256],bf16>
}

// -----

func.func @plain_scales(%a: !torch.vtensor<[4,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a: !torch.vtensor<[4,4],f8E8M0FNU>, %scale_b: !torch.vtensor<[32,16],f8E8M0FNU>) -> !torch.vtensor<[4,128],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{It has the size for NO_SWIZZLE; if that is its layout, give both scales in it, and compile with v1_scales='unswizzled' (--v1-scales unswizzled)}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[4,4],f8E8M0FNU>, !torch.vtensor<[32,16],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,128],bf16>
  return %0 : !torch.vtensor<[4,128],bf16>
}

// -----

func.func @example_inputs(%a: !torch.vtensor<[?,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a: !torch.vtensor<[?],f8E8M0FNU>, %scale_b: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[?,128],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R9: in the example inputs, scale_a is [512], but BlockWise1x32 with SWIZZLE_32_4_4 needs round_up(M, 128) * round_up(ceil(K / 32), 4) = 256 * 4 = 1,024 elements}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false {scaledmm.example_shapes = [[200, 128], [128, 128], [512], [512]]} : !torch.vtensor<[?,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[?],f8E8M0FNU>, !torch.vtensor<[512],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[?,128],bf16>
  return %0 : !torch.vtensor<[?,128],bf16>
}

// -----

func.func @scale_result_malformed(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f32>, %scale_result: !torch.vtensor<[2],f16>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R7: scale_result must be float32, but it is float16}}
  // expected-error @below {{R8: scale_result must have one element, but it is [2]}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %scale_result, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.none, !torch.vtensor<[2],f16>, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}

// -----

func.func @scale_result_with_fp8(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f32>, %scale_result: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],f8E4M3FN> {
  %none = torch.constant.none
  %int24 = torch.constant.int 24
  %false = torch.constant.bool false
  // expected-error @below {{U8: scale_result with an FP8 result has no one meaning}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %scale_result, %int24, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.none, !torch.vtensor<[],f32>, !torch.int, !torch.bool -> !torch.vtensor<[4,8],f8E4M3FN>
  return %0 : !torch.vtensor<[4,8],f8E4M3FN>
}

// -----

func.func @scale_result_dynamic(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f32>, %scale_result: !torch.vtensor<[?],f32>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{U10: scale_result is [?]; make its shape static, or leave it out}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %scale_result, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.none, !torch.vtensor<[?],f32>, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}

// -----

func.func @two_recipes_may_fit(%a: !torch.vtensor<[?,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %scale_a: !torch.vtensor<[?,2],f32>, %scale_b: !torch.vtensor<[2,8],f32>) -> !torch.vtensor<[?,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{U11: _scaled_mm tells its recipe by its scales, and these may be BlockWise128x128/BlockWise1x128 or BlockWise1x128}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[?,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[?,2],f32>, !torch.vtensor<[2,8],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[?,8],bf16>
  return %0 : !torch.vtensor<[?,8],bf16>
}

// -----

func.func @result_is_unused(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[3],f32>) {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  // expected-error @below {{R10: the bias must have N = 8 elements}}
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %bias, %none, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.vtensor<[3],f32>, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return
}
