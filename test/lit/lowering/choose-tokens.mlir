// RUN: scaledmm-opt %s --add-decode-entry --choose-tokens --target h100 | FileCheck %s
// RUN: scaledmm-opt %s --add-decode-entry --choose-tokens --target cpu | FileCheck %s --check-prefix CPU

// CHECK: func.func @decode({{.*}} -> (!torch.vtensor<[?,300],f32>, !torch.vtensor<[?],si32>)
// CHECK: "flow.dispatch"{{.*}}@greedy_parts_
// CHECK: "flow.dispatch"{{.*}}@greedy_
// CHECK: func.func @main({{.*}} -> !torch.vtensor<[?,300],f32>
// CPU-NOT: greedy
func.func @main(%x: !torch.vtensor<[?,300],f32>) -> !torch.vtensor<[?,300],f32> {
  return %x : !torch.vtensor<[?,300],f32>
}
