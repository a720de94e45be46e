// RUN: scaledmm-opt %s --describe-cached-ops | FileCheck %s
// RUN: scaledmm-opt %s --describe-cached-ops --guard-cache | FileCheck %s --check-prefix GUARDED
// RUN: scaledmm-opt %s --describe-cached-ops --bind-kernels --target cpu:x86-64-v3 | FileCheck %s --check-prefix BOUND

// The caches give the description their type, and it refers to them by name.
// CHECK: "scaledmm.cached_attention"(%arg0, %arg1, %arg1, %arg2, %arg3) {caches = ["keys", "values"],
// CHECK-SAME: context = 64 : i64, dtype = "float32", head_dim = 16 : i64, heads = 4 : i64, kv_heads = 2 : i64, rows = 3

// GUARDED: "the tokens do not fit in the context of 64"
// GUARDED: "a sequence must be from 0 to 2"
// GUARDED: "util.global.store"({{.*}}) {global = @scaledmm_spans_0}
// GUARDED: "scaledmm.cached_attention"

// Attention reads the caches that the first dispatch wrote, and those are the ones kept.
// BOUND-LABEL: func.func @main
// BOUND: %[[STORED:[0-9]+]]:3 = "flow.dispatch"({{.*}}) {entry_points = [@scaledmm_store_
// BOUND: "flow.dispatch"({{.*}}, %[[STORED]]#1, %[[STORED]]#2, {{.*}}) {entry_points = [@scaledmm_attend_
// BOUND: "util.global.store"(%[[STORED]]#1) {global = @scaledmm_cache_keys}
// BOUND: "util.global.store"(%[[STORED]]#2) {global = @scaledmm_cache_values}
!query = !torch.vtensor<[?,64],f32>
!key = !torch.vtensor<[?,32],f32>
!places = !torch.vtensor<[?],si64>
!cache = !torch.vtensor<[3,64,2,16],f32>
"scaledmm.state"() {name = "keys", type = !cache} : () -> ()
"scaledmm.state"() {name = "values", type = !cache} : () -> ()
func.func @main(%q: !query, %kv: !key, %positions: !places, %sequences: !places) -> !query {
  %keys = "scaledmm.state.load"() {name = "keys"} : () -> !cache
  %values = "scaledmm.state.load"() {name = "values"} : () -> !cache
  %none = torch.constant.none
  %context = torch.constant.int 64
  %scaling = torch.constant.float 0.25
  %0 = torch.operator "torch.scaledmm.attend"(%q, %kv, %kv, %positions, %sequences, %keys, %values, %none, %none, %none, %none, %context, %context, %scaling, %none)
    : (!query, !key, !key, !places, !places, !cache, !cache, !torch.none, !torch.none, !torch.none, !torch.none, !torch.int, !torch.int, !torch.float, !torch.none) -> !query
  return %0 : !query
}
