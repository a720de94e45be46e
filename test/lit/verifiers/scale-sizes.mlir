// RUN: scaledmm-opt %s --verify-calls --split-input-file --verify-diagnostics

// R9, with each slip that it recognises.

func.func @packed_k(%a: !torch.vtensor<[128,128],f4E2M1FN>, %b: !torch.vtensor<[128,128],f4E2M1FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[1024],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1024],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [512], but BlockWise1x32 with SWIZZLE_32_4_4 needs round_up(M, 128) * round_up(ceil(K / 32), 4) = 128 * 8 = 1,024 elements (M = 128, K = 256). 512 scales fit the packed K of 128; the logical K is 256, so 1,024 are needed}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f4E2M1FN>, !torch.vtensor<[128,128],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @mixed_fp4_fp8_scale_from_doubled_k(%a: !torch.vtensor<[128,128],f4E2M1FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[1024],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[1024],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{K is doubled only when both operands are FP4, so here it stays 128}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[128,128],f4E2M1FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

func.func @mxfp8_swizzled_without_padding(%a: !torch.vtensor<[64,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[64,4],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[64,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[64,4],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{It has the size for NO_SWIZZLE; if that is its layout, pass that as swizzle_a}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[64,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,128],bf16>
  return %0 : !torch.vtensor<[64,128],bf16>
}

// -----

func.func @mxfp8_unswizzled_with_padding(%a: !torch.vtensor<[64,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[512],f8E8M0FNU>, %scale_b0: !torch.vtensor<[128,4],f8E8M0FNU>) -> !torch.vtensor<[64,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[128,4],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{needs [M, ceil(K / 32)] = [64, 4] or the same flattened (M = 64, K = 128). It has the size for SWIZZLE_32_4_4}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_0, %scale_b, %ints_3, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[64,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,128],bf16>
  return %0 : !torch.vtensor<[64,128],bf16>
}

// -----

func.func @block_1x128_scale_b_transposed(%a: !torch.vtensor<[64,384],f8E4M3FN>, %b: !torch.vtensor<[384,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[64,3],f32>, %scale_b0: !torch.vtensor<[3,32],f32>) -> !torch.vtensor<[64,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[64,3],f32>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[3,32],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{needs [N, ceil(K / 128)] = [32, 3] (N = 32, K = 384). It fits the other way round: transpose it}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_0, %scale_b, %ints_4, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[64,384],f8E4M3FN>, !torch.vtensor<[384,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,32],bf16>
  return %0 : !torch.vtensor<[64,32],bf16>
}

// -----

func.func @rowwise_scale_a_rank_1(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32],f32>, %scale_b0: !torch.vtensor<[1,48],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,48],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [32], but RowWise needs [M, 1] = [32, 1] (M = 32, K = 64). Add an axis with unsqueeze(1)}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @rowwise_scale_b_wrong_size(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,1],f32>, %scale_b0: !torch.vtensor<[1,32],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,1],f32>) -> !torch.list<vtensor>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[1,32],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{It fits M = 32, not N: it may be the scale of a}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_1, %ints_0, %scale_b, %ints_1, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @block_128x128_without_l4(%a: !torch.vtensor<[64,640],f8E4M3FN>, %b: !torch.vtensor<[640,256],f8E4M3FN>, %scale_a0: !torch.vtensor<[64,5],f32>, %scale_b0: !torch.vtensor<[5,2],f32>) -> !torch.vtensor<[64,256],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[64,5],f32>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[5,2],f32>) -> !torch.list<vtensor>
  %int5 = torch.constant.int 5
  %ints_5 = torch.prim.ListConstruct %int5 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{needs [round_up(ceil(K / 128), 4), ceil(N / 128)] = [8, 2] (N = 256, K = 640). Pad its blocks along K with rows up to a multiple of 4}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_0, %scale_b, %ints_5, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[64,640],f8E4M3FN>, !torch.vtensor<[640,256],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,256],bf16>
  return %0 : !torch.vtensor<[64,256],bf16>
}

// -----

func.func @block_128x128_like_a_weight(%a: !torch.vtensor<[64,640],f8E4M3FN>, %b: !torch.vtensor<[640,256],f8E4M3FN>, %scale_a0: !torch.vtensor<[64,5],f32>, %scale_b0: !torch.vtensor<[2,5],f32>) -> !torch.vtensor<[64,256],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[64,5],f32>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[2,5],f32>) -> !torch.list<vtensor>
  %int5 = torch.constant.int 5
  %ints_5 = torch.prim.ListConstruct %int5 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{It has K second: transpose it, and pad its rows up to a multiple of 4}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_0, %scale_b, %ints_5, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[64,640],f8E4M3FN>, !torch.vtensor<[640,256],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,256],bf16>
  return %0 : !torch.vtensor<[64,256],bf16>
}

// -----

func.func @block_128x128_floor_n(%a: !torch.vtensor<[32,512],f8E4M3FN>, %b: !torch.vtensor<[512,192],f8E4M3FN>, %scale_a0: !torch.vtensor<[32,4],f32>, %scale_b0: !torch.vtensor<[4,1],f32>) -> !torch.vtensor<[32,192],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[32,4],f32>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[4,1],f32>) -> !torch.list<vtensor>
  %int5 = torch.constant.int 5
  %ints_5 = torch.prim.ListConstruct %int5 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{= [4, 2] (N = 192, K = 512). Its sizes are rounded down, but a partial block has a scale too}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_0, %scale_b, %ints_5, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,512],f8E4M3FN>, !torch.vtensor<[512,192],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,192],bf16>
  return %0 : !torch.vtensor<[32,192],bf16>
}

// -----

func.func @blocks_of_16(%a: !torch.vtensor<[64,96],f8E4M3FN>, %b: !torch.vtensor<[96,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[64,6],f8E8M0FNU>, %scale_b0: !torch.vtensor<[32,3],f8E8M0FNU>) -> !torch.vtensor<[64,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[64,6],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[32,3],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{It fits blocks of 16, not of 32}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_0, %scale_b, %ints_3, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[64,96],f8E4M3FN>, !torch.vtensor<[96,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[64,32],bf16>
  return %0 : !torch.vtensor<[64,32],bf16>
}

// -----

func.func @no_m_fits_this_count(%a: !torch.vtensor<[?,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a0: !torch.vtensor<[256],f8E8M0FNU>, %scale_b0: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[?,128],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[256],f8E8M0FNU>) -> !torch.list<vtensor>
  %int3 = torch.constant.int 3
  %ints_3 = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %ints_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[512],f8E8M0FNU>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{needs round_up(M, 128) * round_up(ceil(K / 32), 4) = round_up(M, 128) * 4 elements (M = ?, K = 128)}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_3, %ints_1, %scale_b, %ints_3, %ints_1, %none, %int15, %ints, %false : !torch.vtensor<[?,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,128],bf16>
  return %0 : !torch.vtensor<[?,128],bf16>
}

// -----

func.func @no_m_fits_these_columns(%a: !torch.vtensor<[?,384],f8E4M3FN>, %b: !torch.vtensor<[384,32],f8E4M3FN>, %scale_a0: !torch.vtensor<[?,2],f32>, %scale_b0: !torch.vtensor<[32,3],f32>) -> !torch.vtensor<[?,32],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[?,2],f32>) -> !torch.list<vtensor>
  %int4 = torch.constant.int 4
  %ints_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[32,3],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{R9: scale_a is [?, 2], but BlockWise1x128 needs [M, ceil(K / 128)] = [M, 3]}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_4, %ints_0, %scale_b, %ints_4, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[?,384],f8E4M3FN>, !torch.vtensor<[384,32],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,32],bf16>
  return %0 : !torch.vtensor<[?,32],bf16>
}
