// RUN: scaledmm-opt %s --bind-kernels --target cpu:x86-64-v3 | FileCheck %s --check-prefixes CHECK,CPU
// RUN: scaledmm-opt %s --bind-kernels --target cuda:sm_80 | FileCheck %s --check-prefixes CHECK,CUDA
// RUN: scaledmm-opt %s --bind-kernels --target rocm:gfx950 | FileCheck %s --check-prefixes CHECK,ROCM

// A CPU multiplies FP4 as bytes.
// CPU: sym_name = "scaledmm_matmul_0_multiply"
// CPU: llvm.x86.avx2.pmadd.ub.sw

// Ampere has no FP4 unit, so the operands are decoded to bfloat16 inside the launch.
// CUDA: flow.dispatch.region
// CUDA: arith.extf %{{.*}} : bf16 to f32

// MI355X applies the scales in its matrix unit.
// ROCM: flow.dispatch.region
// ROCM: arith.scaling_extf %{{.*}} : f4E2M1FN, f8E8M0FNU to f32

// CHECK-LABEL: func.func @main
// CHECK: call @scaledmm_matmul_0(
// CHECK-NOT: scaledmm.matmul
func.func @main(%a: tensor<16x64xi8>, %sa: tensor<64xi8>, %b: tensor<32x64xi8>, %sb: tensor<128xi8>) -> tensor<16x32xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {a = {element = "float4_e2m1fn_x2", scale = {block_k = 32, block_rows = 1, dtype = "float8_e8m0fnu", layout = "plain"}}, b = {element = "float4_e2m1fn_x2", scale = {block_k = 32, block_rows = 1, dtype = "float8_e8m0fnu", layout = "plain"}}, k = 128, m = 16, n = 32, result = "float32"}} : (tensor<16x64xi8>, tensor<64xi8>, tensor<32x64xi8>, tensor<128xi8>) -> tensor<16x32xf32>
  return %0 : tensor<16x32xf32>
}
