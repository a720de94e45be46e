// IREE 3.14 loads the FP8 operands of v_mfma_scale_f32_16x16x128_f8f6f4 into the wrong lanes.
//
//   iree-compile gfx950_mxfp8.mlir --iree-hal-target-device=hip --iree-rocm-target=gfx950 -o mxfp8.vmfb
//   iree-run-module --device=hip --module=mxfp8.vmfb --function=main
//
// A is all ones. B is 1 for 16 <= k < 32, which is in block 0, and otherwise 0. Every scale is 1, except that A's
// block 2 has 4. So every result should be 16. It is 64: those values are multiplied by block 2's scale.

!elements = tensor<16x4x32xf8E4M3FN>
!scales = tensor<16x4xf8E8M0FNU>

func.func @main() -> tensor<16x16xf32> {
  %ones = arith.constant dense<0x38> : tensor<16x4x32xi8>
  %zeros = arith.constant dense<0> : tensor<16x4x32xi8>
  %run = arith.constant dense<0x38> : tensor<16x1x16xi8>
  %one_run = tensor.insert_slice %run into %zeros[0, 0, 16] [16, 1, 16] [1, 1, 1]
      : tensor<16x1x16xi8> into tensor<16x4x32xi8>
  %units = arith.constant dense<127> : tensor<16x4xi8>
  %fours = arith.constant dense<129> : tensor<16x1xi8>
  %one_four = tensor.insert_slice %fours into %units[0, 2] [16, 1] [1, 1] : tensor<16x1xi8> into tensor<16x4xi8>
  %a_bytes = util.optimization_barrier %ones : tensor<16x4x32xi8>
  %b_bytes = util.optimization_barrier %one_run : tensor<16x4x32xi8>
  %a_scale_bytes = util.optimization_barrier %one_four : tensor<16x4xi8>
  %b_scale_bytes = util.optimization_barrier %units : tensor<16x4xi8>

  %a = iree_tensor_ext.bitcast %a_bytes : tensor<16x4x32xi8> -> !elements
  %b = iree_tensor_ext.bitcast %b_bytes : tensor<16x4x32xi8> -> !elements
  %a_scales = iree_tensor_ext.bitcast %a_scale_bytes : tensor<16x4xi8> -> !scales
  %b_scales = iree_tensor_ext.bitcast %b_scale_bytes : tensor<16x4xi8> -> !scales
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16x16xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<16x16xf32>) -> tensor<16x16xf32>
  %product = linalg.generic {
    indexing_maps = [
      affine_map<(m, n, block, k) -> (m, block, k)>, affine_map<(m, n, block, k) -> (n, block, k)>,
      affine_map<(m, n, block, k) -> (m, block)>, affine_map<(m, n, block, k) -> (n, block)>,
      affine_map<(m, n, block, k) -> (m, n)>
    ],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"]
  } ins(%a, %b, %a_scales, %b_scales : !elements, !elements, !scales, !scales) outs(%start : tensor<16x16xf32>) {
  ^bb0(%x: f8E4M3FN, %y: f8E4M3FN, %x_scale: f8E8M0FNU, %y_scale: f8E8M0FNU, %total: f32):
    %left = arith.scaling_extf %x, %x_scale : f8E4M3FN, f8E8M0FNU to f32
    %right = arith.scaling_extf %y, %y_scale : f8E4M3FN, f8E8M0FNU to f32
    %term = arith.mulf %left, %right : f32
    %sum = arith.addf %total, %term : f32
    linalg.yield %sum : f32
  } -> tensor<16x16xf32>
  return %product : tensor<16x16xf32>
}
