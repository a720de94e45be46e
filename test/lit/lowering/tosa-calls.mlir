// RUN: scaledmm-opt %s --call-tosa-functions -o %t
// RUN: FileCheck %s < %t
// RUN: scaledmm-opt %t --release-tosa-calls --record-kernels --bind-kernels --target cpu:x86-64-v3 | FileCheck %s --check-prefix TUNED
// RUN: scaledmm-opt %t --release-tosa-calls --bind-kernels --kernels portable | FileCheck %s --check-prefix PORTABLE
// RUN: sed 's/dtype = "float32"}/dtype = "f32"}/' %t | not scaledmm-opt --release-tosa-calls 2>&1 | FileCheck %s --check-prefix DTYPE
// RUN: sed 's/k = 64 : i64, m = 2/k = 64 : i64, m = 4/' %t | not scaledmm-opt --release-tosa-calls --bind-kernels 2>&1 | FileCheck %s --check-prefix SIZES

// Two calls of one description share a function, which holds the quantiser. A dynamic K has no TOSA.
// CHECK: func.func private @scaledmm_tosa_1(
// CHECK-NEXT: tosa.matmul_t_block_scaled
// CHECK: func.func private @scaledmm_tosa_0(%{{.*}}: tensor<1x2x64xf32>, %{{.*}}: tensor<1x3x64xf4E2M1FN>, %{{.*}}: tensor<1x3x2xf8E8M0FNU>)
// CHECK: %[[A:.*]], %[[SCALES:.*]] = tosa.cast_to_block_scaled
// CHECK-NEXT: tosa.matmul_t_block_scaled %[[A]], %[[SCALES]], %arg1, %arg2
// CHECK-LABEL: func.func @main
// CHECK-NEXT: %[[IN:.*]]:3 = "scaledmm.to_tosa"(%arg0, %arg1, %arg2)
// CHECK-NEXT: %[[OUT:.*]] = call @scaledmm_tosa_0(%[[IN]]#0, %[[IN]]#1, %[[IN]]#2)
// CHECK-NEXT: "scaledmm.from_tosa"(%[[OUT]])
// CHECK: call @scaledmm_tosa_0
// CHECK: call @scaledmm_tosa_1
// CHECK: "scaledmm.matmul"{{.*}}dynamic_k = true

// TUNED-NOT: tosa.
// TUNED-LABEL: func.func @main
// TUNED-NOT: tosa.

// The stage's own function is what the portable kernel calls.
// PORTABLE: call @scaledmm_tosa_1(

// DTYPE: its dtype is wrong: the value cannot be 'f32'
// SIZES: the results of scaledmm.to_tosa do not follow from its description
#quantising = {
  a = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}, quantiser = {rule = "torchao.mxfp4_floor", source = "float32"}},
  b = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}},
  m = 2, n = 3, k = 64, result = "float32"}
#mx = {element = "float4_e2m1fn_x2", scale = {layout = "plain", dtype = "float8_e8m0fnu", block_rows = 1, block_k = 32}}
func.func @main(%x: tensor<2x64xf32>, %b: tensor<3x32xi8>, %s: tensor<6xi8>, %y: tensor<2x?xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>, tensor<3x3xf32>, tensor<2x2xf32>) {
  %0 = "scaledmm.matmul"(%x, %b, %s) {scaledmm.description = #quantising} : (tensor<2x64xf32>, tensor<3x32xi8>, tensor<6xi8>) -> tensor<2x3xf32>
  %1 = "scaledmm.matmul"(%x, %b, %s) {scaledmm.description = #quantising} : (tensor<2x64xf32>, tensor<3x32xi8>, tensor<6xi8>) -> tensor<2x3xf32>
  %2 = "scaledmm.matmul"(%b, %s, %b, %s) {scaledmm.description = {a = #mx, b = #mx, m = 3, n = 3, k = 64, result = "float32"}} : (tensor<3x32xi8>, tensor<6xi8>, tensor<3x32xi8>, tensor<6xi8>) -> tensor<3x3xf32>
  %3 = "scaledmm.matmul"(%y, %y) {scaledmm.description = {a = {element = "float32"}, b = {element = "float32"}, m = 2, n = 2, k = 256, dynamic_k = true, result = "float32"}} : (tensor<2x?xf32>, tensor<2x?xf32>) -> tensor<2x2xf32>
  return %0, %1, %2, %3 : tensor<2x3xf32>, tensor<2x3xf32>, tensor<3x3xf32>, tensor<2x2xf32>
}
