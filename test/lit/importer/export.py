"""Exported PyTorch calls become `torch.aten._scaled_mm_v2`, and that text is read again and described."""

# RUN: %PYTHON %s > %t.mlir
# RUN: FileCheck %s < %t.mlir
# RUN: scaledmm-opt %t.mlir --split-input-file --describe-calls | FileCheck %s --check-prefix=DESCRIBED

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.dialect import mlir_text

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
SWIZZLED = SwizzleType.SWIZZLE_32_4_4


def show(function, element, scales_a, scales_b):
    """A is [32, 128] and B is [128, 64], as stored. A scale is a dtype and a shape."""

    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    given = [(element, 32, 128), (element, 128, 64), *scales_a, *scales_b]
    exported = torch.export.export(Module(), tuple(torch.empty(shape, dtype=dtype) for dtype, *shape in given))
    print(mlir_text.printed(pipeline.read(exported, Options(targets.resolve("cpu"), "portable"))), "// -----")


def functional(recipe_a, recipe_b=None, swizzle=None):
    return lambda a, b, x, y: F.scaled_mm(a, b, x, recipe_a, y, recipe_b or recipe_a, swizzle, swizzle)


# CHECK-LABEL: func.func @main(%arg0: !torch.vtensor<[32,128],f8E4M3FN>, %arg1: !torch.vtensor<[128,64],f8E4M3FN>
# CHECK: %[[SCALES:.*]] = torch.prim.ListConstruct %arg2 : (!torch.vtensor<[],f32>)
# CHECK: torch.aten._scaled_mm_v2 %arg0, %arg1, %[[SCALES]], {{.*}} -> !torch.vtensor<[32,64],bf16>
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: a = {element = "float8_e4m3fn", scale = {dtype = "float32", layout = "plain"}}
show(functional(ScalingType.TensorWise), E4M3, [(torch.float32,)], [(torch.float32,)])

# CHECK-LABEL: func.func @main
# CHECK: torch.prim.ListConstruct %arg3 : (!torch.vtensor<[1,64],f32>)
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: b = {element = "float8_e4m3fn", scale = {block_rows = 1 : i64, dtype = "float32", layout = "plain"}}
show(functional(ScalingType.RowWise), E4M3, [(torch.float32, 32, 1)], [(torch.float32, 1, 64)])

# CHECK-LABEL: func.func @main
# CHECK: torch.constant.int 4
# CHECK: torch.constant.int 5
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: a = {{.*}}block_k = 128 : i64, block_rows = 1 : i64
# DESCRIBED-SAME: block_k = 128 : i64, block_rows = 128 : i64, dtype = "float32", layout = "k_first"
blocks = functional(ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)
show(blocks, E4M3, [(torch.float32, 32, 1)], [(torch.float32, 4, 1)])

# CHECK-LABEL: func.func @main
# CHECK: torch.prim.ListConstruct %arg2 : (!torch.vtensor<[512],f8E8M0FNU>)
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: "float8_e4m3fn", scale = {block_k = 32 : i64, {{.*}} dtype = "float8_e8m0fnu", layout = "32_4_4"
# DESCRIBED-SAME: k = 128 : i64, m
show(functional(ScalingType.BlockWise1x32, swizzle=SWIZZLED), E4M3, [(E8M0, 512)], [(E8M0, 512)])

# CHECK-LABEL: func.func @main(%arg0: !torch.vtensor<[32,128],f4E2M1FN>
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: "float4_e2m1fn_x2", scale = {block_k = 32 : i64
# DESCRIBED-SAME: k = 256 : i64, m
show(functional(ScalingType.BlockWise1x32, swizzle=SWIZZLED), FP4, [(E8M0, 1024)], [(E8M0, 1024)])

# CHECK-LABEL: func.func @main
# CHECK: torch.prim.ListConstruct %arg2 : (!torch.vtensor<[2048],f8E4M3FN>)
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: a = {element = "float4_e2m1fn_x2", scale = {block_k = 16 : i64
show(functional(ScalingType.BlockWise1x16, swizzle=SWIZZLED), FP4, [(E4M3, 2048)], [(E4M3, 2048)])


# CHECK-LABEL: func.func @main
# CHECK: torch.prim.ListConstruct %arg2, %arg3 : (!torch.vtensor<[2048],f8E4M3FN>, !torch.vtensor<[],f32>)
# CHECK: torch.aten._scaled_mm_v2
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: "scaledmm.matmul"(%arg0, %arg2, %arg3, %{{.*}}, %arg4, %arg5)
# DESCRIBED-SAME: a = {element = "float4_e2m1fn_x2", global_scale = true, scale = {block_k = 16 : i64
def two_level(a, b, *scales):
    recipe, swizzle = [ScalingType.BlockWise1x16, ScalingType.TensorWise], [SWIZZLED, SwizzleType.NO_SWIZZLE]
    return F.scaled_mm(a, b, list(scales[:2]), recipe, list(scales[2:]), recipe, swizzle, swizzle)


show(two_level, FP4, [(E4M3, 2048), (torch.float32,)], [(E4M3, 2048), (torch.float32,)])


# CHECK-LABEL: func.func @main
# CHECK-NOT: torch.aten._scaled_mm %
# CHECK: torch.aten._scaled_mm_v2 {{.*}} -> !torch.vtensor<[32,64],f8E4M3FN>
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: a = {element = "float8_e4m3fn", scale = {block_rows = 1 : i64, dtype = "float32"
# DESCRIBED-SAME: result = "float8_e4m3fn"
show(torch._scaled_mm, E4M3, [(torch.float32, 32, 1)], [(torch.float32, 1, 64)])


# CHECK-LABEL: func.func @main
# CHECK: %[[DIMS:.*]] = torch.prim.ListConstruct %int1{{.*}}, %int0{{.*}} : (!torch.int, !torch.int)
# CHECK: %[[FAST:.*]] = torch.constant.bool true
# CHECK: torch.aten._scaled_mm_v2 {{.*}}, %arg3, %int5, %[[DIMS]], %[[FAST]] :
# DESCRIBED-LABEL: func.func @main
# DESCRIBED: bias = "bfloat16", fast_accum = true, k = 128 : i64, m = 32 : i64, n = 64 : i64, result = "float16"
def with_options(a, b, scale, bias):
    options = {"bias": bias, "output_dtype": torch.float16, "contraction_dim": (1, 0), "use_fast_accum": True}
    return F.scaled_mm(a, b, scale, ScalingType.TensorWise, scale, ScalingType.TensorWise, **options)


show(with_options, E4M3, [(torch.float32,)], [(torch.bfloat16, 64)])
