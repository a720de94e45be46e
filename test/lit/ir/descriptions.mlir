// RUN: scaledmm-opt %s --bind-kernels --kernels portable --split-input-file --verify-diagnostics

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{fast_acum is unknown; the keys there are a, b, m, n, k, result, bias, fast_accum}}
  %0 = "scaledmm.matmul"(%a, %a) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 4, n = 4, k = 4, result = "float32", fast_acum = true}} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{its scaledmm.description is wrong: k is missing}}
  %0 = "scaledmm.matmul"(%a, %a) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 4, n = 4, result = "float32"}} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{fast_accum cannot be 1}}
  %0 = "scaledmm.matmul"(%a, %a) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 4, n = 4, k = 4, result = "float32", fast_accum = 1}} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{result cannot be 'f32'}}
  %0 = "scaledmm.matmul"(%a, %a) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 4, n = 4, k = 4, result = "f32"}} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{its scaledmm.description is wrong: the value cannot be None}}
  %0 = "scaledmm.matmul"(%a, %a) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @below {{by its description the operands a, b}}
  %0 = "scaledmm.matmul"(%a) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 4, n = 4, k = 4, result = "float32"}} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}
