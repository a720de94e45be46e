// RUN: scaledmm-opt %s --clamp-gathers --target cuda:sm_90 | FileCheck %s
// RUN: scaledmm-opt %s --clamp-gathers --target cpu | FileCheck %s --check-prefix CPU

#each = affine_map<(i) -> (i)>
#gather = {indexing_maps = [#each, #each], iterator_types = ["parallel"]}
#sum = {indexing_maps = [#each, affine_map<(i) -> ()>], iterator_types = ["reduction"]}

// CPU: func.func @main
// CPU-NOT: arith.minui

// CHECK: %[[LAST:.*]] = arith.constant 7 : index
// CHECK: %[[WITHIN:.*]] = arith.minui %in, %[[LAST]]
// CHECK: tensor.extract %arg0[%[[WITHIN]]]
// CHECK: tensor.extract %arg0[%in]
func.func @main(%x: tensor<8xf32>, %places: tensor<4xindex>, %zero: tensor<f32>) -> (tensor<f32>, tensor<4xf32>) {
  %empty = tensor.empty() : tensor<4xf32>
  %terms = linalg.generic #gather ins(%places : tensor<4xindex>) outs(%empty : tensor<4xf32>) {
  ^bb0(%place: index, %old: f32):
    %element = tensor.extract %x[%place] : tensor<8xf32>
    linalg.yield %element : f32
  } -> tensor<4xf32>
  %total = linalg.generic #sum ins(%terms : tensor<4xf32>) outs(%zero : tensor<f32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<f32>
  %unreduced = linalg.generic #gather ins(%places : tensor<4xindex>) outs(%empty : tensor<4xf32>) {
  ^bb0(%place: index, %old: f32):
    %element = tensor.extract %x[%place] : tensor<8xf32>
    linalg.yield %element : f32
  } -> tensor<4xf32>
  return %total, %unreduced : tensor<f32>, tensor<4xf32>
}
