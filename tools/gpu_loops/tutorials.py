"""The kernels of Triton's tutorials, read from a clone and compiled for a GPU that need not be present."""

import ast
import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import loops
import triton
from own import HEAD_DIM, SIZE
from triton.backends.compiler import GPUTarget

from scaledmm.formats.dtypes import E4M3, E4M3FNUZ
from scaledmm.targets.gpu import Gpu

FOLDER = "python/tutorials"
_MATMUL, _BLOCK_SCALED, _ATTENTION = "09-persistent-matmul.py", "10-block-scaled-matmul.py", "06-fused-attention.py"
_SCRATCH = tempfile.TemporaryDirectory()  # Triton reads a kernel's source from its file
# A file, its kernel, the types of that kernel's arguments, its constants, and the compiler's options.
Variant = tuple[str, str, dict[str, str], dict[str, Any], dict[str, int]]


def main_loop(clone: Path, name: str, gpu: Gpu) -> loops.Loop | None:
    """A tutorial tunes its tile on the GPU. Here it gets the largest of its own that fits, with the least spill."""
    found = []
    for file, function, types, constants, options in _variants(name, gpu):
        kernel = getattr(_kernels(clone / FOLDER / file), function)
        made = _compiled(kernel, types, constants, options, gpu)
        if made.metadata.shared <= gpu.shared_kib * 1024:
            code = made.asm["ptx"].encode() if gpu.backend == "cuda" else made.asm["hsaco"]
            found.append(loops.main_loop(code, gpu, made.metadata.num_warps * gpu.lanes, made.metadata.shared))
            if not found[-1].spilled_bytes:
                break
    return min(found, key=lambda loop: loop.spilled_bytes, default=None)


def _variants(name: str, gpu: Gpu) -> Iterator[Variant]:
    """None for a kernel that no tutorial has."""
    taken = {element for unit in gpu.units if not unit.scale for element in unit.elements}
    if name == "attention":
        yield from _attention(gpu)
    elif name == "bfloat16":
        yield from _matmul(gpu, "bf16", 2)
    elif name == "fp8-fast" and taken & {E4M3, E4M3FNUZ}:
        yield from _matmul(gpu, "fp8e4nv" if E4M3 in taken else "fp8e4b8", 1)
    elif name in ("mxfp8", "mxfp4") and gpu.has_tma and gpu.units[0].scale:
        yield from _block_scaled(gpu, 1 + (name == "mxfp4"))


def _matmul(gpu: Gpu, element: str, size: int) -> Iterator[Variant]:
    types = {"a_ptr": f"*{element}", "b_ptr": f"*{element}", "c_ptr": "*fp16"}
    hopper, specialised = gpu.family == "wgmma", gpu.family in ("wgmma", "tcgen05.mma")
    function = "matmul_kernel_descriptor_persistent" if gpu.has_tma else "matmul_kernel"
    constants = {"stride_ak": 1, "stride_bk": 1, "stride_cn": 1, "GROUP_SIZE_M": 8, "NUM_SMS": gpu.multiprocessors}
    constants |= {"WARP_SPECIALIZE": specialised, "FLATTEN": not hopper, "EPILOGUE_SUBTILE": not hopper}
    for n, k, stages in (256, 128, 4), (256, 128, 3), (128, 128, 3), (128, 64, 3), (128, 64, 2):
        if gpu.backend == "rocm" or stages - (not specialised) <= gpu.shared_kib * 1024 // ((128 + n) * k):
            tile = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": max(k // size, 64)}
            options = {"num_warps": 4 if hopper else 8, "num_stages": stages if gpu.backend == "cuda" else 2}
            yield _MATMUL, function, types, constants | tile, options


def _block_scaled(gpu: Gpu, per_byte: int) -> Iterator[Variant]:
    element, k = "fp8e4nv" if per_byte == 1 else "u8", 128 * per_byte
    constants = dict.fromkeys("MNK", SIZE) | {"ELEM_PER_BYTE_A": per_byte, "ELEM_PER_BYTE_B": per_byte}
    constants |= {"output_type": 1, "VEC_SIZE": 32, "BLOCK_M": 128, "BLOCK_K": k, "rep_m": 1, "rep_k": k // 128}
    n, stages = (256, 4) if gpu.family == "tcgen05.mma" else (128, 3)
    boxes = {"a": f"{element}[128,128]", "b": f"{element}[{n},128]", "c": f"fp16[128,{n}]"}
    boxes |= {"a_scale": f"u8[1,1,{k // 128},2,256]", "b_scale": f"u8[1,{n // 128},{k // 128},2,256]"}
    types = {f"{name}_desc": f"tensordesc<{box}>" for name, box in boxes.items()}
    constants |= {"BLOCK_N": n, "rep_n": n // 128, "NUM_STAGES": stages}
    yield _BLOCK_SCALED, "block_scaled_matmul_kernel", types, constants, {"num_warps": 4 if n == 256 else 8}


def _attention(gpu: Gpu) -> Iterator[Variant]:
    types = {"sm_scale": "fp32", "M": "*fp32"} | {f"desc_{name}": "*fp16" for name in "qkvo"}
    specialised = gpu.family in ("wgmma", "tcgen05.mma")
    constants = {"HEAD_DIM": HEAD_DIM, "FP8_OUTPUT": False, "STAGE": 1, "BLOCK_M": 128}
    constants |= {"warp_specialize": specialised, "IS_HOPPER": gpu.family == "wgmma"}
    for keys, stages in [(128, 2), (64, 3)] if specialised else [(64, 3), (32, 3)]:
        options = {"num_warps": 4 if specialised else 8, "num_stages": stages if gpu.backend == "cuda" else 1}
        yield _ATTENTION, "_attn_fwd", types, constants | {"BLOCK_N": keys}, options


@functools.cache
def _kernels(tutorial: Path) -> Any:
    """A module of its kernels alone, without their autotuners. The rest of a tutorial needs a GPU."""
    functions = [node for node in ast.parse(tutorial.read_text("utf-8")).body if isinstance(node, ast.FunctionDef)]
    kernels = [node for node in functions if any("triton.jit" in ast.unparse(x) for x in node.decorator_list)]
    for node in kernels:
        node.decorator_list = [ast.parse("triton.jit", mode="eval").body]
    file = Path(_SCRATCH.name, tutorial.name)
    file.write_text("\n".join(["import triton", "import triton.language as tl", *map(ast.unparse, kernels)]), "utf-8")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _compiled(kernel: Any, types: dict[str, str], constants: dict[str, Any], options: dict[str, int], gpu: Gpu) -> Any:
    """Every other argument is a size. All are specialised as a launch with round sizes would have them."""
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    facts = {(at,): [["tt.divisibility", 16]] for at, type in enumerate(signature.values()) if type[0] in "*i"}
    for at, type in enumerate(signature.values()):
        if gpu.backend == "rocm" and type[0] == "*":
            facts[at,].append(["tt.pointer_range", 32])
    source = triton.compiler.ASTSource(kernel, signature, {x: constants[x] for x in signature if x in constants}, facts)
    hardware = ("cuda", int(gpu.arch.removeprefix("sm_"))) if gpu.backend == "cuda" else ("hip", gpu.arch)
    return triton.compile(source, GPUTarget(*hardware, gpu.lanes), options)
