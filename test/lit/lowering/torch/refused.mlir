// RUN: scaledmm-opt %s --legalise --split-input-file --verify-diagnostics

func.func @fp4(%x: !torch.vtensor<[4],f4E2M1FN>) -> !torch.vtensor<[4],f4E2M1FN> {
  // expected-error @+1 {{aten.neg cannot compute on float4_e2m1fn_x2}}
  %0 = torch.aten.neg %x : !torch.vtensor<[4],f4E2M1FN> -> !torch.vtensor<[4],f4E2M1FN>
  return %0 : !torch.vtensor<[4],f4E2M1FN>
}

// -----

func.func @opaque(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  // expected-error @+1 {{mylib.mystery is not an op that scaledmm compiles}}
  %0 = torch.operator "torch.mylib.mystery"(%x) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  return %0 : !torch.vtensor<[4],f32>
}

// -----

func.func @unknown_rule(%x: !torch.vtensor<[4,32],f32>) -> !torch.vtensor<[4,1],f32> {
  %rule = torch.constant.str "nobody.fp8"
  %none = torch.constant.none
  // expected-error @+1 {{the name of a known rule}}
  %q:2 = torch.operator "torch.scaledmm.quantise"(%x, %rule, %none) : (!torch.vtensor<[4,32],f32>, !torch.str, !torch.none) -> (!torch.vtensor<[4,32],f8E4M3FN>, !torch.vtensor<[4,1],f32>)
  return %q#1 : !torch.vtensor<[4,1],f32>
}
