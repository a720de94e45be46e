// RUN: scaledmm-opt %s --hoist-size-checks | FileCheck %s

// CHECK: cf.assert {{.*}} "of an input"
// CHECK: math.exp
// CHECK: cf.assert {{.*}} "of a result"
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = math.exp %x : tensor<?xf32>
  %zero = arith.constant 0 : index
  %of_y = tensor.dim %y, %zero : tensor<?xf32>
  %y_is_filled = arith.cmpi ne, %of_y, %zero : index
  cf.assert %y_is_filled, "of a result"
  %of_x = tensor.dim %x, %zero : tensor<?xf32>
  %x_is_filled = arith.cmpi ne, %of_x, %zero : index
  cf.assert %x_is_filled, "of an input"
  return %y : tensor<?xf32>
}
