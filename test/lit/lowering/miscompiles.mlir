// RUN: scaledmm-opt %s --isolate-slices --vary-terms | FileCheck %s

#each = affine_map<(i) -> (i)>
#sum = {indexing_maps = [#each, affine_map<(i) -> ()>], iterator_types = ["reduction"]}

// CHECK: %[[SLICE:.*]] = tensor.extract_slice
// CHECK: %[[WHOLE:.*]] = "iree_tensor_ext.compute_barrier.start"(%[[SLICE]])
// CHECK: tensor.extract %[[WHOLE]]
// CHECK: %[[FLAGS:.*]] = "iree_tensor_ext.compute_barrier.start"{{.*}} -> tensor<4xi8>
// CHECK: ins(%{{.*}}, %[[FLAGS]] :
// CHECK: %[[TERM:.*]] = arith.select
// CHECK: arith.addf %[[TERM]]
// CHECK: ins(%arg0 :
func.func @main(%x: tensor<8xf32>, %zero: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %even = tensor.extract_slice %x[0] [4] [2] : tensor<8xf32> to tensor<4xf32>
  %empty = tensor.empty() : tensor<4xf32>
  %same = linalg.generic {indexing_maps = [#each], iterator_types = ["parallel"]} outs(%empty : tensor<4xf32>) {
  ^bb0(%old: f32):
    %one = arith.constant 1 : index
    %element = tensor.extract %even[%one] : tensor<4xf32>
    linalg.yield %element : f32
  } -> tensor<4xf32>
  %of_same = linalg.generic #sum ins(%same : tensor<4xf32>) outs(%zero : tensor<f32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<f32>
  %of_x = linalg.generic #sum ins(%x : tensor<8xf32>) outs(%zero : tensor<f32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<f32>
  return %of_same, %of_x : tensor<f32>, tensor<f32>
}
