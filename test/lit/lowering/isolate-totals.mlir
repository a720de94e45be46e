// RUN: scaledmm-opt %s --isolate-totals | FileCheck %s

#rows = affine_map<(i, j) -> (i)>
#columns = affine_map<(i, j) -> (j)>
#both = affine_map<(i, j) -> (i, j)>

// CHECK: %[[TOTAL:.*]] = linalg.generic {{.*}} "reduction"
// CHECK: %[[STORED:.*]] = "iree_tensor_ext.compute_barrier.start"(%[[TOTAL]])
// CHECK: ins(%[[STORED]], %[[STORED]] :
func.func @main(%x: tensor<4x4xf32>, %zeros: tensor<4xf32>) -> tensor<4x4xf32> {
  %total = linalg.generic {indexing_maps = [#both, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x4xf32>) outs(%zeros : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<4xf32>
  %pairs = linalg.generic {indexing_maps = [#rows, #columns, #both], iterator_types = ["parallel", "parallel"]}
      ins(%total, %total : tensor<4xf32>, tensor<4xf32>) outs(%x : tensor<4x4xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<4x4xf32>
  return %pairs : tensor<4x4xf32>
}
