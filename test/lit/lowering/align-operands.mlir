// RUN: scaledmm-opt %s --align-operands --target h100 | FileCheck %s

// CHECK-LABEL: @main
func.func @main(%flat: tensor<99xi8>, %rows: tensor<9x16xi8>) -> (tensor<2x16xi8>, tensor<99xi8>) {
  // CHECK: %[[WHOLE:.*]] = tensor.extract_slice %arg1
  // CHECK: %[[EVEN:.*]] = tensor.expand_shape
  %whole = tensor.extract_slice %rows[3, 0] [2, 16] [1, 1] : tensor<9x16xi8> to tensor<2x16xi8>
  %at_48 = tensor.extract_slice %flat[48] [32] [1] : tensor<99xi8> to tensor<32xi8>
  %even = tensor.expand_shape %at_48 [[0, 1]] output_shape [2, 16] : tensor<32xi8> into tensor<2x16xi8>
  %at_3 = tensor.extract_slice %flat[3] [32] [1] : tensor<99xi8> to tensor<32xi8>
  %odd = tensor.expand_shape %at_3 [[0, 1]] output_shape [2, 16] : tensor<32xi8> into tensor<2x16xi8>
  // CHECK: %[[COPY:.*]] = linalg.generic
  // CHECK: %[[RESULTS:.*]]:2 = "flow.dispatch"(%[[WHOLE]], %[[EVEN]], %[[COPY]])
  %kept, %joined = "flow.dispatch"(%whole, %even, %odd) {entry_points = [@kernel::@kernel]}
    : (tensor<2x16xi8>, tensor<2x16xi8>, tensor<2x16xi8>) -> (tensor<2x16xi8>, tensor<2x16xi8>)
  // CHECK: %[[APART:.*]] = linalg.generic
  // CHECK: tensor.collapse_shape %[[APART]]
  // CHECK: return %[[RESULTS]]#0
  %line = tensor.collapse_shape %joined [[0, 1]] : tensor<2x16xi8> into tensor<32xi8>
  %all = tensor.insert_slice %line into %flat[3] [32] [1] : tensor<32xi8> into tensor<99xi8>
  return %kept, %all : tensor<2x16xi8>, tensor<99xi8>
}
