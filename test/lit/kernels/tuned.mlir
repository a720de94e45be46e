// RUN: scaledmm-opt %s --bind-kernels --target cpu:x86-64-v3 | FileCheck %s --check-prefixes CHECK,CPU
// RUN: scaledmm-opt %s --bind-kernels --target cuda:sm_80 | FileCheck %s --check-prefixes CHECK,CUDA
// RUN: scaledmm-opt %s --bind-kernels --target rocm:gfx950 | FileCheck %s --check-prefixes CHECK,ROCM

// A CPU multiplies FP4 as bytes.
// CPU: sym_name = "scaledmm_multiply_
// CPU: llvm.x86.avx2.pmadd.ub.sw

// CPU-LABEL: func.func @main
// CPU: "flow.dispatch"{{.*}}@scaledmm_prepare_
// CPU: "flow.dispatch"{{.*}}@scaledmm_multiply_

// Ampere has no FP4 unit, so B is decoded to bfloat16 in registers.
// CUDA: fma.rn.bf16x2
// CUDA: llvm.nvvm.mma.m16n8k16.row.col.bf16
// CUDA-LABEL: func.func @main
// CUDA: "flow.dispatch"{{.*}}@few_rows_

// MI355X applies the scales in its matrix unit, in a kernel that Triton has compiled.
// ROCM: path = "few_rows_{{.*}}.hsaco"
// ROCM-LABEL: func.func @main
// ROCM: "flow.dispatch"{{.*}}::@triton::@few_rows_

// CHECK-NOT: scaledmm.matmul
func.func @main(%a: tensor<16x64xi8>, %sa: tensor<64xi8>, %b: tensor<32x64xi8>, %sb: tensor<128xi8>) -> tensor<16x32xf32> {
  %0 = "scaledmm.matmul"(%a, %sa, %b, %sb) {scaledmm.description = {a = {element = "float4_e2m1fn_x2", scale = {block_k = 32, block_rows = 1, dtype = "float8_e8m0fnu", layout = "plain"}}, b = {element = "float4_e2m1fn_x2", scale = {block_k = 32, block_rows = 1, dtype = "float8_e8m0fnu", layout = "plain"}}, k = 128, m = 16, n = 32, result = "float32"}} : (tensor<16x64xi8>, tensor<64xi8>, tensor<32x64xi8>, tensor<128xi8>) -> tensor<16x32xf32>
  return %0 : tensor<16x32xf32>
}
