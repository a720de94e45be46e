// RUN: scaledmm-opt %s --upgrade-legacy-calls --split-input-file --v1-scales swizzled | FileCheck %s --check-prefixes=CHECK,SWIZZLED
// RUN: scaledmm-opt %s --upgrade-legacy-calls --split-input-file --v1-scales unswizzled | FileCheck %s --check-prefixes=CHECK,PLAIN

// CHECK-LABEL: func.func @row_wise
// CHECK: %[[SCALE:.*]] = torch.prim.ListConstruct %arg2
// CHECK-NEXT: %[[ROW_WISE:.*]] = torch.constant.int 1
// CHECK-NEXT: %[[RECIPE:.*]] = torch.prim.ListConstruct %[[ROW_WISE]]
// CHECK: torch.aten._scaled_mm_v2 %arg0, %arg1, %[[SCALE]], %[[RECIPE]],
func.func @row_wise(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[4,1],f32>, %scale_b: !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[4,1],f32>, !torch.vtensor<[1,8],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}

// -----

// CHECK-LABEL: func.func @scale_of_a_gets_k_first_and_l4_rows
// CHECK: %[[A:.*]] = torch.aten.t %arg2
// CHECK: torch.aten.constant_pad_nd %[[A]], {{.*}} -> !torch.vtensor<[8,2],f32>
// CHECK: torch.aten.t %arg3 : {{.*}} -> !torch.vtensor<[8,5],f32>
func.func @scale_of_a_gets_k_first_and_l4_rows(%a: !torch.vtensor<[200,640],f8E4M3FN>, %b: !torch.vtensor<[640,8],f8E4M3FN>, %scale_a: !torch.vtensor<[2,5],f32>, %scale_b: !torch.vtensor<[5,8],f32>) -> !torch.vtensor<[200,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[200,640],f8E4M3FN>, !torch.vtensor<[640,8],f8E4M3FN>, !torch.vtensor<[2,5],f32>, !torch.vtensor<[5,8],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[200,8],bf16>
  return %0 : !torch.vtensor<[200,8],bf16>
}

// -----

// CHECK-LABEL: func.func @scale_of_b_gets_l4_rows
// CHECK-NOT: torch.aten.t
// CHECK: torch.aten.constant_pad_nd %arg3, {{.*}} -> !torch.vtensor<[8,2],f32>
func.func @scale_of_b_gets_l4_rows(%a: !torch.vtensor<[4,640],f8E4M3FN>, %b: !torch.vtensor<[640,256],f8E4M3FN>, %scale_a: !torch.vtensor<[4,5],f32>, %scale_b: !torch.vtensor<[5,2],f32>) -> !torch.vtensor<[4,256],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,640],f8E4M3FN>, !torch.vtensor<[640,256],f8E4M3FN>, !torch.vtensor<[4,5],f32>, !torch.vtensor<[5,2],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,256],bf16>
  return %0 : !torch.vtensor<[4,256],bf16>
}

// -----

// CHECK-LABEL: func.func @layout_is_the_options
// CHECK: torch.constant.int 3
// CHECK-NEXT: torch.prim.ListConstruct
// SWIZZLED-NEXT: torch.constant.int 1
// PLAIN-NEXT: torch.constant.int 0
func.func @layout_is_the_options(%a: !torch.vtensor<[128,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %scale_a: !torch.vtensor<[512],f8E8M0FNU>, %scale_b: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[128,128],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[512],f8E8M0FNU>, !torch.vtensor<[512],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[128,128],bf16>
  return %0 : !torch.vtensor<[128,128],bf16>
}

// -----

// CHECK-LABEL: func.func @no_recipe_fits
// CHECK: torch.aten._scaled_mm %arg0
func.func @no_recipe_fits(%a: !torch.vtensor<[4,16],f8E4M3FN>, %b: !torch.vtensor<[16,8],f8E4M3FN>, %scale_a: !torch.vtensor<[4],f32>, %scale_b: !torch.vtensor<[8],f32>) -> !torch.vtensor<[4,8],bf16> {
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[4,16],f8E4M3FN>, !torch.vtensor<[16,8],f8E4M3FN>, !torch.vtensor<[4],f32>, !torch.vtensor<[8],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[4,8],bf16>
  return %0 : !torch.vtensor<[4,8],bf16>
}

// -----

// The IR's own swizzle tells, whatever the option says.
// CHECK-LABEL: func.func @swizzled_in_the_graph
// CHECK: torch.aten._scaled_mm_v2 {{.*}}scaledmm.v1_swizzle = 1
func.func @swizzled_in_the_graph(%a: !torch.vtensor<[?,128],f8E4M3FN>, %b: !torch.vtensor<[128,128],f8E4M3FN>, %tiles: !torch.vtensor<[?,4,32,1,4],f8E8M0FNU>, %scale_b: !torch.vtensor<[512],f8E8M0FNU>) -> !torch.vtensor<[?,128],bf16> {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %int3 = torch.constant.int 3
  %int0 = torch.constant.int 0
  %last = torch.constant.int -1
  %int15 = torch.constant.int 15
  %false = torch.constant.bool false
  %swizzled = torch.aten.transpose.int %tiles, %int1, %int3 : !torch.vtensor<[?,4,32,1,4],f8E8M0FNU>, !torch.int, !torch.int -> !torch.vtensor<[?,1,32,4,4],f8E8M0FNU>
  %scale_a = torch.aten.flatten.using_ints %swizzled, %int0, %last : !torch.vtensor<[?,1,32,4,4],f8E8M0FNU>, !torch.int, !torch.int -> !torch.vtensor<[?],f8E8M0FNU>
  %0 = torch.aten._scaled_mm %a, %b, %scale_a, %scale_b, %none, %none, %int15, %false : !torch.vtensor<[?,128],f8E4M3FN>, !torch.vtensor<[128,128],f8E4M3FN>, !torch.vtensor<[?],f8E8M0FNU>, !torch.vtensor<[512],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[?,128],bf16>
  return %0 : !torch.vtensor<[?,128],bf16>
}
