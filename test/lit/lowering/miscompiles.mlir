// RUN: scaledmm-opt %s --isolate-gathers --isolate-reductions | FileCheck %s

#each = affine_map<(i) -> (i)>

// CHECK: %[[SLICE:.*]] = tensor.extract_slice
// CHECK: %[[WHOLE:.*]] = "iree_tensor_ext.compute_barrier.start"(%[[SLICE]])
// CHECK: tensor.extract %[[WHOLE]]
// CHECK: %[[STORED:.*]] = "iree_tensor_ext.compute_barrier.start"
// CHECK: linalg.reduce ins(%[[STORED]]
// CHECK-NOT: compute_barrier
// CHECK: linalg.reduce ins(%arg0
func.func @main(%x: tensor<8xf32>, %zero: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %even = tensor.extract_slice %x[0] [4] [2] : tensor<8xf32> to tensor<4xf32>
  %empty = tensor.empty() : tensor<4xf32>
  %same = linalg.generic {indexing_maps = [#each], iterator_types = ["parallel"]} outs(%empty : tensor<4xf32>) {
  ^bb0(%old: f32):
    %one = arith.constant 1 : index
    %element = tensor.extract %even[%one] : tensor<4xf32>
    linalg.yield %element : f32
  } -> tensor<4xf32>
  %of_same = linalg.reduce ins(%same : tensor<4xf32>) outs(%zero : tensor<f32>) dimensions = [0] (%a: f32, %b: f32) {
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  }
  %of_x = linalg.reduce ins(%x : tensor<8xf32>) outs(%zero : tensor<f32>) dimensions = [0] (%a: f32, %b: f32) {
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  }
  return %of_same, %of_x : tensor<f32>, tensor<f32>
}
