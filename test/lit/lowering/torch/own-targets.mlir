// RUN: scaledmm-opt %s --own-targets | FileCheck %s

!matrix = !torch.vtensor<[4,8],f32>
!row = !torch.vtensor<[1,8],f32>

// The input is copied. The first write's result is not, but the part that the second one reads from it is.
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<4x8xf32>)
// CHECK: %[[FIRST:.*]] = torch.aten.slice_scatter
// CHECK-NOT: tensor<4x8xf32>
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<1x8xf32>)
// CHECK-NOT: tensor<4x8xf32>
// CHECK: torch.aten.slice_scatter %[[FIRST]]
func.func @main(%x: !matrix, %y: !row) -> !matrix {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %first = torch.aten.slice_scatter %x, %y, %0, %0, %1, %1 : !matrix, !row, !torch.int, !torch.int, !torch.int, !torch.int -> !matrix
  %part = torch.aten.slice.Tensor %first, %0, %0, %1, %1 : !matrix, !torch.int, !torch.int, !torch.int, !torch.int -> !row
  %second = torch.aten.slice_scatter %first, %part, %0, %1, %2, %1 : !matrix, !row, !torch.int, !torch.int, !torch.int, !torch.int -> !matrix
  return %second : !matrix
}
