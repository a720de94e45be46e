// RUN: scaledmm-opt %s --split-input-file --verify-diagnostics

func.func @too_few_operands(%a: !torch.vtensor) -> !torch.vtensor {
  // expected-error @below {{torch.aten._scaled_mm takes 8 operands (self, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum), but it has 2}}
  %0 = torch.aten._scaled_mm %a, %a : !torch.vtensor, !torch.vtensor -> !torch.vtensor
  return %0 : !torch.vtensor
}

// -----

func.func @scale_outside_a_list(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{torch.aten._scaled_mm_v2 cannot take a !torch.vtensor<[],f32> as scale_a}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}

// -----

func.func @result_is_no_tensor(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.int {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{torch.aten._scaled_mm_v2 must have one result, a tensor}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.int
  return %0 : !torch.int
}

// -----

func.func @undefined_value() -> i32 {
  // expected-error @below {{use of undeclared SSA value name}}
  return %0 : i32
}

// -----

func.func @three_example_shapes(%a: !torch.vtensor<[32,64],f8E4M3FN>, %b: !torch.vtensor<[64,48],f8E4M3FN>, %scale_a0: !torch.vtensor<[],f32>, %scale_b0: !torch.vtensor<[],f32>) -> !torch.vtensor<[32,48],bf16> {
  %scale_a = torch.prim.ListConstruct %scale_a0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %ints_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %scale_b = torch.prim.ListConstruct %scale_b0 : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %none = torch.constant.none
  %int15 = torch.constant.int 15
  %ints = torch.prim.ListConstruct : () -> !torch.list<int>
  %false = torch.constant.bool false
  // expected-error @below {{has a malformed scaledmm.example_shapes}}
  %0 = torch.aten._scaled_mm_v2 %a, %b, %scale_a, %ints_0, %ints_0, %scale_b, %ints_0, %ints_0, %none, %int15, %ints, %false {scaledmm.example_shapes = [[32, 64], [64, 48], []]} : !torch.vtensor<[32,64],f8E4M3FN>, !torch.vtensor<[64,48],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[32,48],bf16>
  return %0 : !torch.vtensor<[32,48],bf16>
}
