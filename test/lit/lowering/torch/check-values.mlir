// RUN: scaledmm-opt %s --check-values | FileCheck %s

// CHECK-LABEL: @main
// CHECK: cf.assert {{.*}}an index of index_select is out of range for axis 0 of size 8
func.func @main(%x: !torch.vtensor<[8],f32>, %index: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3],f32> {
  %axis = torch.constant.int 0
  %0 = torch.aten.index_select %x, %axis, %index : !torch.vtensor<[8],f32>, !torch.int, !torch.vtensor<[3],si64> -> !torch.vtensor<[3],f32>
  return %0 : !torch.vtensor<[3],f32>
}
