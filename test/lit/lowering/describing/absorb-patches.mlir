// RUN: scaledmm-opt %s --hoist-literals --describe-linears --absorb-patches | FileCheck %s
// RUN: scaledmm-opt %s --hoist-literals --describe-linears --absorb-patches --target vulkan | FileCheck %s --check-prefix LEFT
// RUN: scaledmm-opt %s --write-convolutions | FileCheck %s --check-prefix TOSA
// RUN: sed 's/\[9,64\]/[10,64]/' %s | not scaledmm-opt - --absorb-patches 2>&1 | FileCheck %s --check-prefix WRONG

// CHECK-NOT: scaledmm.patches
// CHECK: "scaledmm.quantised_convolution"(%arg0,
// CHECK-SAME: patches = {depth = 32 : i64, image = [1, 3, 4, 20],

// A target without the kernel copies the patches for its matmul.
// LEFT: torch.scaledmm.patches
// LEFT: "scaledmm.matmul"

// TOSA: tosa.pad {{.*}} -> tensor<1x3x4x32xf32>
// TOSA: tosa.concat {{.*}} -> tensor<1x3x3x64xf32>

// WRONG: scaledmm.patches takes floats
func.func @main(%x: !torch.vtensor<[1,3,4,20],f32>) -> !torch.vtensor<[9,4],f32> {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %32 = torch.constant.int 32
  %rule = torch.constant.str "scaledmm.int8_block"
  %element = torch.constant.str "mxint8"
  %size = torch.prim.ListConstruct %1, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0 : (!torch.int, !torch.int) -> !torch.list<int>
  %w = torch.vtensor.literal(dense<1> : tensor<4x64xsi8>) : !torch.vtensor<[4,64],si8>
  %s = torch.vtensor.literal(dense<1.0> : tensor<4x2xf8E8M0FNU>) : !torch.vtensor<[4,2],f8E8M0FNU>
  %rows = torch.operator "torch.scaledmm.patches"(%x, %size, %ones, %zeros, %ones, %32) : (!torch.vtensor<[1,3,4,20],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int) -> !torch.vtensor<[9,64],f32>
  %y = torch.operator "torch.scaledmm.linear"(%rows, %w, %s, %none, %none, %1, %32, %rule, %element) : (!torch.vtensor<[9,64],f32>, !torch.vtensor<[4,64],si8>, !torch.vtensor<[4,2],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.int, !torch.str, !torch.str) -> !torch.vtensor<[9,4],f32>
  return %y : !torch.vtensor<[9,4],f32>
}
