// RUN: scaledmm-opt %s --split-input-file --bind-kernels --kernels portable | FileCheck %s

// MX is the one op. The boundary pads K from 40 to 64 and unswizzles.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK-SAME: %[[A:.*]]: tensor<1x2x64xf4E2M1FN>, %[[SA:.*]]: tensor<1x2x2xf8E8M0FNU>, %[[B:.*]]: tensor<1x3x64xf4E2M1FN>, %[[SB:.*]]: tensor<1x3x2xf8E8M0FNU>)
// CHECK-SAME: scaledmm.description
// CHECK-NEXT: %[[SUM:.*]] = tosa.matmul_t_block_scaled %[[A]], %[[SA]], %[[B]], %[[SB]]
// CHECK-NEXT: return %[[SUM]]
// CHECK: tensor.pad {{.*}} high[0, 12]
// CHECK: tensor.extract {{.*}} : tensor<512xi8>
// CHECK: call @scaledmm_tosa_0
func.func @mxfp4(%a: tensor<2x20xi8>, %sa: tensor<512xi8>, %b: tensor<3x20xi8>, %sb: tensor<512xi8>) -> tensor<2x3xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float4_e2m1fn_x2", scale = {layout = "32_4_4", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
    b = {element = "float4_e2m1fn_x2", scale = {layout = "32_4_4", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
    m = 2, n = 3, k = 40, result = "float32"}}
    : (tensor<2x20xi8>, tensor<512xi8>, tensor<3x20xi8>, tensor<512xi8>) -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}

// -----

// Row-wise scales multiply the result, before the bias. An E4M3 result saturates.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK: dense<1.000000e+00> : tensor<1x2x1xf8E8M0FNU>
// CHECK: %[[SUM:.*]] = tosa.matmul_t_block_scaled
// CHECK: %[[SCALES:.*]] = tosa.mul {{.*}} (tensor<1x2x1xf32>, tensor<1x1x3xf32>
// CHECK: %[[SCALED:.*]] = tosa.mul %[[SUM]], %[[SCALES]]
// CHECK: %[[BIASED:.*]] = tosa.add %[[SCALED]]
// CHECK: %[[CLAMPED:.*]] = tosa.clamp %[[BIASED]] {max_val = 4.480000e+02
// CHECK: tosa.cast %[[CLAMPED]] {{.*}} -> tensor<1x2x3xf8E4M3FN>
func.func @row_wise(%a: tensor<2x32xi8>, %sa: tensor<2xf32>, %b: tensor<3x32xi8>, %sb: tensor<3xf32>, %bias: tensor<3xbf16>) -> tensor<2x3xi8> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb, %bias) {scaledmm.description = {
    a = {element = "float8_e4m3fn", scale = {layout = "plain", dtype = "float32", block_rows = 1}},
    b = {element = "float8_e4m3fn", scale = {layout = "plain", dtype = "float32", block_rows = 1}},
    m = 2, n = 3, k = 32, result = "float8_e4m3fn", bias = "bfloat16"}}
    : (tensor<2x32xi8>, tensor<2xf32>, tensor<3x32xi8>, tensor<3xf32>, tensor<3xbf16>) -> tensor<2x3xi8>
  return %0 : tensor<2x3xi8>
}

// -----

// A dynamic number of unit scales comes from quantising a tiled constant.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK: tosa.dim
// CHECK: %[[TILED:.*]] = tosa.tile
// CHECK: tosa.cast_to_block_scaled %[[TILED]]
// CHECK: tosa.matmul_t_block_scaled {{.*}} -> tensor<1x?x3xf32>
func.func @dynamic_tensor_wise(%a: tensor<?x32xi8>, %sa: tensor<1xf32>, %b: tensor<3x32xi8>, %sb: tensor<1xf32>) -> tensor<?x3xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float8_e5m2", scale = {layout = "plain", dtype = "float32"}},
    b = {element = "float8_e5m2", scale = {layout = "plain", dtype = "float32"}},
    n = 3, k = 32, result = "float32"}}
    : (tensor<?x32xi8>, tensor<1xf32>, tensor<3x32xi8>, tensor<1xf32>) -> tensor<?x3xf32>
  return %0 : tensor<?x3xf32>
}

// -----

// NVFP4 dequantises each operand, so nothing grows with M x N x K.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK: tosa.cast_from_block_scaled {{.*}} -> tensor<1x2x64xf32>
// CHECK: tosa.mul {{.*}} (tensor<2x4x16xf32>, tensor<2x4x1xf32>
// CHECK: tosa.mul {{.*}} (tensor<3x4x16xf32>, tensor<3x4x1xf32>
// CHECK: tosa.matmul {{.*}} (tensor<1x2x64xf32>, tensor<1x64x3xf32>
func.func @nvfp4(%a: tensor<2x32xi8>, %sa: tensor<8xi8>, %b: tensor<3x32xi8>, %sb: tensor<12xi8>) -> tensor<2x3xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e4m3fn", block_rows = 1, block_k = 16}},
    b = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e4m3fn", block_rows = 1, block_k = 16}},
    m = 2, n = 3, k = 64, result = "float32"}}
    : (tensor<2x32xi8>, tensor<8xi8>, tensor<3x32xi8>, tensor<12xi8>) -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}

// -----

// A 128 x 128 scale is repeated for each of its rows.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK-SAME: tensor<1x130x256xf8E4M3FN>, %{{.*}}: tensor<1x130x2xf32>)
// CHECK: tosa.mul {{.*}} (tensor<130x2x128xf32>, tensor<130x2x1xf32>
// CHECK: tosa.matmul %
func.func @tiles(%a: tensor<2x256xi8>, %sa: tensor<4xf32>, %b: tensor<130x256xi8>, %sb: tensor<8xf32>) -> tensor<2x130xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float8_e4m3fn", scale = {layout = "plain", dtype = "float32", block_rows = 1, block_k = 128}},
    b = {element = "float8_e4m3fn", scale = {layout = "k_first", dtype = "float32", block_rows = 128, block_k = 128}},
    m = 2, n = 130, k = 256, result = "float32"}}
    : (tensor<2x256xi8>, tensor<4xf32>, tensor<130x256xi8>, tensor<8xf32>) -> tensor<2x130xf32>
  return %0 : tensor<2x130xf32>
}

// -----

// The one op takes one element type, so a mixed pair uses tosa.matmul.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK: tosa.cast_from_block_scaled {{.*}} (tensor<1x2x32xf8E4M3FN>
// CHECK: tosa.cast_from_block_scaled {{.*}} (tensor<1x3x32xf8E5M2>
// CHECK: tosa.matmul %
func.func @mixed(%a: tensor<2x32xi8>, %sa: tensor<2xi8>, %b: tensor<3x32xi8>, %sb: tensor<3xi8>) -> tensor<2x3xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float8_e4m3fn", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
    b = {element = "float8_e5m2", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
    m = 2, n = 3, k = 32, result = "float32"}}
    : (tensor<2x32xi8>, tensor<2xi8>, tensor<3x32xi8>, tensor<3xi8>) -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}

// -----

// TOSA has no fnuz types, so they are decoded and encoded at the boundary.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK-SAME: tensor<1x2x5xf32>{{.*}} -> tensor<1x2x3xf32>
// CHECK: tosa.matmul %
// CHECK: call @scaledmm_tosa_0
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<2x3xi8>)
func.func @fnuz(%a: tensor<2x5xi8>, %sa: tensor<2xf32>, %b: tensor<3x5xi8>, %sb: tensor<3xf32>) -> tensor<2x3xi8> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {
    a = {element = "float8_e4m3fnuz", scale = {layout = "plain", dtype = "float32", block_rows = 1}},
    b = {element = "float8_e4m3fnuz", scale = {layout = "plain", dtype = "float32", block_rows = 1}},
    m = 2, n = 3, k = 5, result = "float8_e4m3fnuz"}}
    : (tensor<2x5xi8>, tensor<2xf32>, tensor<3x5xi8>, tensor<3xf32>) -> tensor<2x3xi8>
  return %0 : tensor<2x3xi8>
}

// -----

// A wide A is only cast.
// CHECK-LABEL: func.func private @scaledmm_tosa_0(
// CHECK: tosa.cast {{.*}} (tensor<1x2x32xbf16>) -> tensor<1x2x32xf32>
// CHECK: tosa.cast_from_block_scaled {{.*}} (tensor<1x3x32xf4E2M1FN>
// CHECK: tosa.matmul %
func.func @weight_only(%a: tensor<2x32xbf16>, %b: tensor<3x16xi8>, %sb: tensor<3xi8>) -> tensor<2x3xbf16> {
  %0 = "scaledmm.matmul"(%a, %b, %sb) {scaledmm.description = {
    a = {element = "bfloat16"},
    b = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
    m = 2, n = 3, k = 32, result = "bfloat16"}}
    : (tensor<2x32xbf16>, tensor<3x16xi8>, tensor<3xi8>) -> tensor<2x3xbf16>
  return %0 : tensor<2x3xbf16>
}
