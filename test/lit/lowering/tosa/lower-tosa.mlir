// RUN: scaledmm-opt %s --split-input-file --verify-diagnostics --lower-tosa | FileCheck %s
// RUN: scaledmm-opt %s --split-input-file --verify-diagnostics --lower-tosa --target vulkan | FileCheck %s --check-prefix GPU

// CHECK-LABEL: @block_scaled_matmul(
// CHECK-SAME: tensor<1x2x32xi8>, %{{.*}}: tensor<1x2x2xi8>
// CHECK: "reduction"]} ins({{.*}} : tensor<2x64xf64>, tensor<3x64xf64>)
// GPU-LABEL: @block_scaled_matmul(
// GPU-NOT: f64
// GPU: ins({{.*}} : tensor<2x64xf32>, tensor<3x64xf32>, tensor<2x64xf32>, tensor<3x64xf32>)
// GPU-NOT: f64
func.func @block_scaled_matmul(%a: tensor<1x2x64xf4E2M1FN>, %b: tensor<1x2x2xf8E8M0FNU>, %c: tensor<1x3x64xf4E2M1FN>, %d: tensor<1x3x2xf8E8M0FNU>) -> (tensor<1x2x3xf32>) {
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %c, %d) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<1x2x64xf4E2M1FN>, tensor<1x2x2xf8E8M0FNU>, tensor<1x3x64xf4E2M1FN>, tensor<1x3x2xf8E8M0FNU>) -> (tensor<1x2x3xf32>)
  return %r0 : tensor<1x2x3xf32>
}

// -----

// CHECK-LABEL: @batches(
// CHECK: "reduction"]} ins({{.*}} : tensor<4x2x64xf64>, tensor<4x3x64xf64>)
// GPU-LABEL: @batches(
func.func @batches(%a: tensor<4x2x64x!tosa.mxint8>, %b: tensor<4x2x2xf8E8M0FNU>, %c: tensor<4x3x64x!tosa.mxint8>, %d: tensor<4x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>) {
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %c, %d) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<4x2x64x!tosa.mxint8>, tensor<4x2x2xf8E8M0FNU>, tensor<4x3x64x!tosa.mxint8>, tensor<4x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>)
  return %r0 : tensor<4x2x3xf32>
}

// -----

// CHECK-LABEL: @plain_matmul(
// CHECK: "reduction"]} ins({{.*}} : tensor<2x5xf32>, tensor<3x5xf32>) outs({{.*}} : tensor<2x3xf64>)
func.func @plain_matmul(%a: tensor<1x2x5xf32>, %b: tensor<1x5x3xf32>) -> (tensor<1x2x3xf32>) {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %r0 = "tosa.matmul"(%a, %b, %zero, %zero)
    : (tensor<1x2x5xf32>, tensor<1x5x3xf32>, tensor<1xf32>, tensor<1xf32>) -> (tensor<1x2x3xf32>)
  return %r0 : tensor<1x2x3xf32>
}

// -----

// CHECK-LABEL: @dequantise(
// CHECK: cf.assert {{.*}} the sizes of the operands of tosa.cast_from_block_scaled do not agree
// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<?x32x1xbf16>)
func.func @dequantise(%a: tensor<?x32xf6E2M3FN>, %b: tensor<?x1xf8E8M0FNU>) -> (tensor<?x32xbf16>) {
  %r0 = "tosa.cast_from_block_scaled"(%a, %b) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<?x32xf6E2M3FN>, tensor<?x1xf8E8M0FNU>) -> (tensor<?x32xbf16>)
  return %r0 : tensor<?x32xbf16>
}

// -----

// CHECK-LABEL: @quantise(
// CHECK-SAME: -> (tensor<2x32xi8>, tensor<2x2xi8>)
// CHECK: "reduction"]} ins({{.*}} : tensor<4x1x32xf32>) outs({{.*}} : tensor<4x1xi32>)
func.func @quantise(%a: tensor<2x64xf32>) -> (tensor<2x64xf4E2M1FN>, tensor<2x2xf8E8M0FNU>) {
  %r0, %r1 = "tosa.cast_to_block_scaled"(%a) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<2x64xf32>) -> (tensor<2x64xf4E2M1FN>, tensor<2x2xf8E8M0FNU>)
  return %r0, %r1 : tensor<2x64xf4E2M1FN>, tensor<2x2xf8E8M0FNU>
}

// -----

// CHECK-LABEL: @cast_on_bits(
// CHECK-NOT: arith.truncf
// CHECK: arith.trunci {{.*}} : i32 to i8
func.func @cast_on_bits(%a: tensor<4xf32>) -> (tensor<4xf8E5M2>) {
  %r0 = "tosa.cast"(%a)
    : (tensor<4xf32>) -> (tensor<4xf8E5M2>)
  return %r0 : tensor<4xf8E5M2>
}

// -----

// CHECK-LABEL: @bfloat16_arithmetic(
// CHECK: arith.addf {{.*}} : f32
func.func @bfloat16_arithmetic(%a: tensor<4xbf16>, %b: tensor<4xbf16>) -> (tensor<4xbf16>) {
  %r0 = "tosa.add"(%a, %b)
    : (tensor<4xbf16>, tensor<4xbf16>) -> (tensor<4xbf16>)
  return %r0 : tensor<4xbf16>
}

// -----

// CHECK-LABEL: @maximum(
// CHECK: arith.constant 0xFF800000 : f32
// CHECK: arith.maximumf
func.func @maximum(%a: tensor<2x4xf32>) -> (tensor<2x1xf32>) {
  %r0 = "tosa.reduce_max"(%a) {axis = 1 : i32}
    : (tensor<2x4xf32>) -> (tensor<2x1xf32>)
  return %r0 : tensor<2x1xf32>
}

// -----

// CHECK-LABEL: @moved_bytes(
// CHECK: linalg.transpose ins(%{{.*}} : tensor<2x4xi8>)
func.func @moved_bytes(%a: tensor<2x4xf8E4M3FN>) -> (tensor<4x2xf8E4M3FN>) {
  %r0 = "tosa.transpose"(%a) {perms = array<i32: 1, 0>}
    : (tensor<2x4xf8E4M3FN>) -> (tensor<4x2xf8E4M3FN>)
  return %r0 : tensor<4x2xf8E4M3FN>
}

// -----

// CHECK-LABEL: @packed_constant(
// CHECK: arith.constant dense<[33, 127]> : tensor<2xi8>
func.func @packed_constant() -> (tensor<4xf4E2M1FN>) {
  %r0 = "tosa.const"() {values = dense<[0.5, 1.0, -6.0, 6.0]> : tensor<4xf4E2M1FN>}
    : () -> (tensor<4xf4E2M1FN>)
  return %r0 : tensor<4xf4E2M1FN>
}

// -----

// CHECK-LABEL: @dynamic_reshape(
// CHECK: flow.tensor.reshape{{.*}} -> tensor<?x2xf32>
func.func @dynamic_reshape(%a: tensor<?x4xf32>) -> (tensor<?x2xf32>) {
  %shape = "tosa.const_shape"() {values = dense<[-1, 2]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %r0 = "tosa.reshape"(%a, %shape)
    : (tensor<?x4xf32>, !tosa.shape<2>) -> (tensor<?x2xf32>)
  return %r0 : tensor<?x2xf32>
}

// -----

// CHECK-LABEL: @reshaped_planes(
// CHECK: flow.tensor.reshape{{.*}} -> tensor<1x32xi8>
// CHECK: flow.tensor.reshape{{.*}} -> tensor<1x2xi8>
func.func @reshaped_planes(%a: tensor<2x32xf4E2M1FN>, %b: tensor<2x1xf8E8M0FNU>) -> (tensor<1x64xf4E2M1FN>, tensor<1x2xf8E8M0FNU>) {
  %shape = "tosa.const_shape"() {values = dense<[1, 64]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %r0, %r1 = "tosa.reshape_block_scaled"(%a, %b, %shape) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<2x32xf4E2M1FN>, tensor<2x1xf8E8M0FNU>, !tosa.shape<2>) -> (tensor<1x64xf4E2M1FN>, tensor<1x2xf8E8M0FNU>)
  return %r0, %r1 : tensor<1x64xf4E2M1FN>, tensor<1x2xf8E8M0FNU>
}

// -----

func.func @fp4_transpose(%a: tensor<2x4xf4E2M1FN>) -> (tensor<4x2xf4E2M1FN>) {
  // expected-error @below {{tosa.transpose on f4E2M1FN elements has no lowering}}
  %r0 = "tosa.transpose"(%a) {perms = array<i32: 1, 0>}
    : (tensor<2x4xf4E2M1FN>) -> (tensor<4x2xf4E2M1FN>)
  return %r0 : tensor<4x2xf4E2M1FN>
}

// -----

func.func @custom(%a: tensor<2xf32>) -> (tensor<2xf32>) {
  // expected-error @below {{has no lowering to linalg}}
  %r0 = "tosa.custom"(%a) {operator_name = "x", domain_name = "y", implementation_attrs = ""}
    : (tensor<2xf32>) -> (tensor<2xf32>)
  return %r0 : tensor<2xf32>
}
