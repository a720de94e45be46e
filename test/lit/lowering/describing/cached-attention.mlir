// RUN: scaledmm-opt %s --describe-cached-attention | FileCheck %s
// RUN: scaledmm-opt %s --lower-attention --target cpu:x86-64-v3 | FileCheck %s --check-prefix BOUND

// CHECK: "scaledmm.cached_attention"
// CHECK-SAME: context = 64 : i64, dtype = "float32", head_dim = 16 : i64, heads = 4 : i64, kv_heads = 2 : i64

// BOUND: sym_name = "scaledmm_cached_attention_0_attend"
// BOUND-LABEL: func.func @main
// BOUND: call @scaledmm_cached_attention_0(
// BOUND: "util.global.store"({{.*}}) {global = @scaledmm_keys_0}
func.func @main(%q: !torch.vtensor<[?,64],f32>, %kv: !torch.vtensor<[?,32],f32>, %angles: !torch.vtensor<[64,16],f32>, %position: !torch.vtensor<[1],si64>) -> !torch.vtensor<[?,64],f32> {
  %window = torch.constant.int 64
  %scaling = torch.constant.float 0.25
  %0 = torch.operator "torch.scaledmm.attend"(%q, %kv, %kv, %angles, %angles, %position, %window, %scaling) : (!torch.vtensor<[?,64],f32>, !torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>, !torch.vtensor<[64,16],f32>, !torch.vtensor<[64,16],f32>, !torch.vtensor<[1],si64>, !torch.int, !torch.float) -> !torch.vtensor<[?,64],f32>
  return %0 : !torch.vtensor<[?,64],f32>
}
