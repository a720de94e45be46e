// RUN: scaledmm-opt %s --admit-ops | FileCheck %s

// CHECK-LABEL: @main(
// CHECK-NOT: assume_strict
// CHECK: cf.assert {{.*}}admit-ops.mlir:{{[0-9]+}}: the dynamic sizes of the operands of aten.dot do not fit it
// CHECK-NOT: torch.aten.dot
// CHECK: torch.aten.mul.Tensor
// CHECK-NOT: torch.aten.dot
// CHECK: return
func.func @main(%x: !torch.vtensor<[?],si32>, %y: !torch.vtensor<[?],si32>) -> !torch.vtensor<[],si32>
    attributes {torch.assume_strict_symbolic_shapes} {
  %0 = torch.aten.dot %x, %y : !torch.vtensor<[?],si32>, !torch.vtensor<[?],si32> -> !torch.vtensor<[],si32>
  return %0 : !torch.vtensor<[],si32>
}
