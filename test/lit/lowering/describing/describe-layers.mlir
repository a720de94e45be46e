// RUN: scaledmm-opt %s --describe-layers | FileCheck %s
// RUN: scaledmm-opt %s --describe-layers --absorb-attention-views | FileCheck %s --check-prefix VIEWS
// RUN: scaledmm-opt %s --describe-layers --target vulkan | FileCheck %s --check-prefix LEFT

// CHECK: "scaledmm.attention"
// CHECK-SAME: causal = true, dtype = "float32", key = [1, 2, unit, 16], query = [1, 2, unit, 16], scale = 2.500000e-01

// VIEWS-NOT: torch.aten.transpose
// VIEWS: %[[RESULT:.*]] = "scaledmm.attention"(%arg0, %arg0, %arg0)
// VIEWS-SAME: tokens_first = ["query", "key", "value", "result"]
// VIEWS-NEXT: return %[[RESULT]]

// A target without a kernel leaves the op to the table of ops.
// LEFT: torch.aten.scaled_dot_product_attention
func.func @main(%x: !torch.vtensor<[1,?,2,16],f32>) -> !torch.vtensor<[1,?,2,16],f32> {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %zero = torch.constant.float 0.0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %0 = torch.aten.transpose.int %x, %one, %two : !torch.vtensor<[1,?,2,16],f32>, !torch.int, !torch.int -> !torch.vtensor<[1,2,?,16],f32>
  %1 = torch.aten.scaled_dot_product_attention %0, %0, %0, %none, %zero, %true, %none, %false : !torch.vtensor<[1,2,?,16],f32>, !torch.vtensor<[1,2,?,16],f32>, !torch.vtensor<[1,2,?,16],f32>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !torch.vtensor<[1,2,?,16],f32>
  %2 = torch.aten.transpose.int %1, %two, %one : !torch.vtensor<[1,2,?,16],f32>, !torch.int, !torch.int -> !torch.vtensor<[1,?,2,16],f32>
  return %2 : !torch.vtensor<[1,?,2,16],f32>
}
