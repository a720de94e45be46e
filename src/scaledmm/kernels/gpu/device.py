"""What a module must say about its GPU."""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.targets.gpu import BY_NAME

# The first version of PTX that has each architecture. IREE's runtime needs a driver that reads 7.3 in any case.
_OLDEST_PTX = {
    "sm_80": 73,
    "sm_86": 73,
    "sm_89": 78,
    "sm_90": 78,
    "sm_100": 86,
    "sm_103": 88,
    "sm_120": 87,
    "sm_121": 88,
}
_DEVICES = {
    # IREE's code uses only 16-bit mma.sync here, and no more shared memory than every NVIDIA GPU has.
    "cuda": """#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
        iree_codegen.target_info = #iree_gpu.target<arch = "{arch}", features = "+ptx{ptx}", wgp = <
        compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic,
        mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>], subgroup_size_choices = [32],
        max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
        max_workgroup_memory_bytes = 49152, max_workgroup_counts = [2147483647, 65535, 65535]>>}}>]> : !hal.device""",
    # Each of IREE's own Vulkan targets is silently wrong somewhere. The default has no 8-bit storage, and then reads
    # four words for a vector of four bytes. The others reduce across a subgroup of their own GPU's size.
    "vulkan": """#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{
        iree_codegen.target_info = #iree_gpu.target<arch = "", features = "spirv:v1.6,cap:Shader", wgp = <
        compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none,
        subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128,
        max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}}>]> : !hal.device""",
}


def describe_device(program: Program, options: Options) -> None:
    """Describes the GPU in the module, where IREE has no description of its own or a wrong one."""
    gpu = BY_NAME.get(options.target.name)
    if gpu is not None and gpu.described:
        device = mlir.Attribute.parse(_DEVICES[gpu.backend].format(arch=gpu.arch, ptx=_OLDEST_PTX.get(gpu.arch)))
        program.module.operation.attributes["hal.device.targets"] = mlir.ArrayAttr.get([device])


def compiler_flags(options: Options) -> list[str]:
    """Left alone, IREE asks for a newer PTX than common drivers read."""
    if options.target.backend != "cuda":
        return []
    return [f"--iree-cuda-target-features=+ptx{_OLDEST_PTX[options.target.arch]}"]
