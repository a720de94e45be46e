// RUN: scaledmm-opt %s --split-input-file --verify-diagnostics --describe-tosa-calls | FileCheck %s

// CHECK-LABEL: @shared_b(
// CHECK: "scaledmm.matmul"{{.*}}element = "float4_e2m1fn_x2"{{.*}}k = 64 : i64, m = 8 : i64, n = 3 : i64{{.*}} (tensor<8x32xi8>, tensor<8x2xi8>, tensor<3x32xi8>, tensor<3x2xi8>)
func.func @shared_b(%a: tensor<4x2x64xf4E2M1FN>, %b: tensor<4x2x2xf8E8M0FNU>, %c: tensor<1x3x64xf4E2M1FN>, %d: tensor<1x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>) {
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %c, %d) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<4x2x64xf4E2M1FN>, tensor<4x2x2xf8E8M0FNU>, tensor<1x3x64xf4E2M1FN>, tensor<1x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>)
  return %r0 : tensor<4x2x3xf32>
}

// -----

// CHECK-LABEL: @batches(
// CHECK: scf.for
// CHECK: "scaledmm.matmul"{{.*}}element = "float6_e3m2fn"{{.*}}m = 2 : i64
// CHECK: tensor.insert_slice
func.func @batches(%a: tensor<4x2x64xf6E3M2FN>, %b: tensor<4x2x2xf8E8M0FNU>, %c: tensor<4x3x64xf6E3M2FN>, %d: tensor<4x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>) {
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %c, %d) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<4x2x64xf6E3M2FN>, tensor<4x2x2xf8E8M0FNU>, tensor<4x3x64xf6E3M2FN>, tensor<4x3x2xf8E8M0FNU>) -> (tensor<4x2x3xf32>)
  return %r0 : tensor<4x2x3xf32>
}

// -----

// CHECK-LABEL: @constant_b(
// CHECK-NOT: tosa.const
// CHECK: "scaledmm.weight"() {{.*}} -> tensor<1x32xi8>
// CHECK: "scaledmm.matmul"{{.*}}b = {constant = true, element = "mxint8"
func.func @constant_b(%a: tensor<1x2x32x!tosa.mxint8>, %b: tensor<1x2x1xf8E8M0FNU>) -> (tensor<1x2x1xf32>) {
  %w = "tosa.const"() {values = dense<tensor<1x1x32x!tosa.mxint8> : [[[0 : i8, 1 : i8, 2 : i8, 3 : i8, 4 : i8, 5 : i8, 6 : i8, 7 : i8, 8 : i8, 9 : i8, 10 : i8, 11 : i8, 12 : i8, 13 : i8, 14 : i8, 15 : i8, 16 : i8, 17 : i8, 18 : i8, 19 : i8, 20 : i8, 21 : i8, 22 : i8, 23 : i8, 24 : i8, 25 : i8, 26 : i8, 27 : i8, 28 : i8, 29 : i8, 30 : i8, 31 : i8]]]>} : () -> tensor<1x1x32x!tosa.mxint8>
  %s = "tosa.const"() {values = dense<2.0> : tensor<1x1x1xf8E8M0FNU>} : () -> tensor<1x1x1xf8E8M0FNU>
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %w, %s) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<1x2x32x!tosa.mxint8>, tensor<1x2x1xf8E8M0FNU>, tensor<1x1x32x!tosa.mxint8>, tensor<1x1x1xf8E8M0FNU>) -> (tensor<1x2x1xf32>)
  return %r0 : tensor<1x2x1xf32>
}

// -----

// CHECK-LABEL: @successor(
// CHECK-SAME: tensor<1x2x32xf8E5M2>, %{{.*}}: tensor<1x2x1xf8E8M0FNU>)
// CHECK: "scaledmm.matmul"{{.*}}a = {element = "float8_e5m2"{{.*}}b = {constant = true, element = "float4_e2m1fn_x2"
func.func @successor(%a: tensor<1x2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>) -> (tensor<1x2x2xf32>) {
  %w = "tosa.const"() {values = dense<tensor<1x2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f4E2M1FN, {2.0, 4.0}>> : 1.5 : f4E2M1FN>} : () -> tensor<1x2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f4E2M1FN>>
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %r0 = "tosa.matmul_t"(%a, %w, %zero, %zero)
    : (tensor<1x2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>, tensor<1x2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f4E2M1FN>>, tensor<1xf32>, tensor<1xf32>) -> (tensor<1x2x2xf32>)
  return %r0 : tensor<1x2x2xf32>
}

// -----

// A description on a function proves nothing. Nor does a seal whose checksum is wrong.
// CHECK-LABEL: @forged(
// CHECK-NEXT: tosa.abs
func.func @forged(%a: tensor<1x1x1xf32>) -> tensor<1x1x1xf32> {
  %0 = call @tagged(%a) : (tensor<1x1x1xf32>) -> tensor<1x1x1xf32>
  return %0 : tensor<1x1x1xf32>
}
func.func private @tagged(%a: tensor<1x1x1xf32>) -> tensor<1x1x1xf32> attributes {scaledmm.description = {}} {
  %0 = "tosa.abs"(%a) {
    scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 1, n = 1, k = 1, result = "float32"},
    scaledmm.seal = {arguments = {a = 1, b = 1}, checksum = "0", layer = ""}} : (tensor<1x1x1xf32>) -> tensor<1x1x1xf32>
  return %0 : tensor<1x1x1xf32>
}

// -----

func.func @dynamic_k(%a: tensor<1x2x?xf4E2M1FN>, %b: tensor<1x2x?xf8E8M0FNU>, %c: tensor<1x3x?xf4E2M1FN>, %d: tensor<1x3x?xf8E8M0FNU>) -> (tensor<1x2x3xf32>) {
  // expected-error @below {{has a dynamic K}}
  %r0 = "tosa.matmul_t_block_scaled"(%a, %b, %c, %d) {block_size = #tosa.block_size<BLOCK_SIZE_32>}
    : (tensor<1x2x?xf4E2M1FN>, tensor<1x2x?xf8E8M0FNU>, tensor<1x3x?xf4E2M1FN>, tensor<1x3x?xf8E8M0FNU>) -> (tensor<1x2x3xf32>)
  return %r0 : tensor<1x2x3xf32>
}

// -----

func.func @unranked(%a: tensor<*xf32>) -> (tensor<*xf32>) {
  // expected-error @below {{give every tensor a rank}}
  %r0 = "tosa.abs"(%a)
    : (tensor<*xf32>) -> (tensor<*xf32>)
  return %r0 : tensor<*xf32>
}

// -----

func.func @odd_fp4(%a: tensor<3xf4E2M1FN>) -> (tensor<3xf4E2M1FN>) {
  // expected-error @below {{its last size must be even}}
  %r0 = "tosa.identity"(%a)
    : (tensor<3xf4E2M1FN>) -> (tensor<3xf4E2M1FN>)
  return %r0 : tensor<3xf4E2M1FN>
}

// -----

func.func @joined(%a: tensor<1x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>, %b: tensor<1x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>) -> (tensor<2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>) {
  // expected-error @below {{tosa.concat has no lowering on block-scaled tensors}}
  %r0 = "tosa.concat"(%a, %b) {axis = 0 : i32}
    : (tensor<1x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>, tensor<1x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>) -> (tensor<2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>)
  return %r0 : tensor<2x32x!tosa.block_scaled<BLOCK_SHAPE_32:f8E8M0FNU:f8E5M2>>
}

// -----

func.func @recursive(%a: tensor<2xf32>) -> tensor<2xf32> {
  %0 = "tosa.abs"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  // expected-error @below {{@recursive calls itself}}
  %1 = call @recursive(%0) : (tensor<2xf32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// -----

func.func @unsigned(%a: tensor<2xui8>) -> tensor<2xf32> {
  // expected-error @below {{TOSA's integers are signless}}
  %0 = "tosa.cast"(%a) : (tensor<2xui8>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
