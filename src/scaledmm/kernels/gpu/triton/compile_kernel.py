"""Compiles a Triton kernel for a GPU that need not be present, and fits it to IREE's way of launching it.

This is a script for a child process, and imports nothing of scaledmm's:

    python compile_kernel.py FOLDER PACKAGE.MODULE FUNCTION SPEC.json CODE FACTS.json
"""

import collections
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import PTXASError

# The versions of PTX to try, oldest first, so that old drivers read it. The first is the one that brought the
# architecture. sm_89's FP8 and sm_100's block-scaled instruction need the last.
_PTX_VERSIONS = {
    "sm_89": (78, 84),
    "sm_90": (80,),
    "sm_100": (86, 88),
    "sm_103": (88,),
    "sm_120": (87,),
    "sm_121": (88,),
}
# Older assemblers take a descriptor's strides in units of 16 bytes. Triton follows them when it is asked for older PTX,
# which a newer driver would then misread.
_PTX_FOR_TMA = 86
_PLACEHOLDER = "unnamed_entry"  # Triton's cache would return a kernel under the first name that it had


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return collections.namedtuple("Record", value)(*map(_frozen, value.values()))
    return tuple(value) if isinstance(value, list) else value


def _specialised(kernel: Any, spec: dict) -> Any:
    names, given = kernel.arg_names, spec["parameters"]
    if list(given) != [name for name in names if name in given]:
        sys.exit(f"{kernel.__name__} must take {', '.join(given)} in this order")
    signature = {name: given.get(name, "constexpr") for name in names}
    constants = {name: _frozen(spec["constants"].get(name)) for name in names if name not in given}
    aligned = {(names.index(name),): [["tt.divisibility", divisor]] for name, divisor in spec["divisors"].items()}
    return triton.compiler.ASTSource(kernel, signature, constants, aligned)


def _for_cuda(source: Any, spec: dict, options: dict) -> tuple[Any, bytes, int]:
    # Shared memory already limits the blocks on a multiprocessor, so ptxas should not spill to fit more. Specialised
    # warps share out the registers themselves.
    options = options | {"maxnreg": None if spec["specialised"] else 255}
    target = GPUTarget("cuda", int(spec["arch"].removeprefix("sm_")), 32)
    versions = [max(each, _PTX_FOR_TMA * spec["tma"]) for each in _PTX_VERSIONS.get(spec["arch"], (78,))]
    for version in versions:
        try:
            made = triton.compile(source, target, options | {"ptx_version": version})
            break
        except PTXASError:
            if version == versions[-1]:
                raise
    ptx = _without_register_race(made.asm["ptx"])
    if made.metadata.global_scratch_size:
        ptx = _with_scratch_as_binding(ptx, [*spec["parameters"].values()])
    ptx = _with_proxy_fences(ptx)
    if ".block_scale" in ptx:  # CUDA 12.8 reads PTX 8.7, but refuses the operands that Triton gives this `mma`
        ptx = ptx.replace("\n.version 8.7\n", "\n.version 8.8\n")
    return made, ptx.replace(_PLACEHOLDER, spec["name"]).encode(), _stack_bytes(made.asm["cubin"])


def _with_scratch_as_binding(ptx: str, types: list[str]) -> str:
    """Triton takes its scratch memory after the integers, and aligned to 128 bytes. IREE passes every buffer first."""
    declared = re.findall(rf"\t\.param .*{_PLACEHOLDER}_param_\d+,\n", ptx)
    scratch, first_integer = declared[len(types)], declared[types.index("i32")]
    ptx = ptx.replace(scratch, "").replace(first_integer, scratch + first_integer)
    load = rf"ld\.param\S*\s+(%rd\d+), \[{_PLACEHOLDER}_param_{len(types)}\];"
    ptx, loads = re.subn(load, r"\g<0>\n\tadd.s64 \1, \1, 127;\n\tand.b64 \1, \1, -128;", ptx)
    assert loads == ptx.count(f"[{_PLACEHOLDER}_param_{len(types)}"), "the pointer is read in no other way"
    return ptx


def _with_proxy_fences(ptx: str) -> str:
    """TMA and the asynchronous units see ordinary writes to shared memory only after a fence, which Triton may omit.

    Those writes are a descriptor's, in memory that TMA then fills, and those of `cp.async`.
    """
    fenced = r"\g<0>\n\tfence.proxy.async.shared::cta;"
    ptx = re.sub(r"fence\.proxy\.tensormap[^;]*;", fenced, ptx)
    if not re.search(r"wgmma|tcgen05", ptx):
        return ptx
    # Not where Triton's own follows, before any branch or matrix instruction.
    return re.sub(r"cp\.async\.wait_group[^;]*;(?!(?:(?!\$L|mma)[\s\S])*?fence\.proxy\.async)", fenced, ptx)


def _without_register_race(ptx: str) -> str:
    """Waits for each group of `wgmma` as it is committed, in a kernel that gives one its A in registers.

    Triton goes on while one is in flight. The driver assembles our PTX, and before CUDA 13.3 it may reuse those
    registers too early: https://github.com/triton-lang/triton/issues/9433.
    """
    if not re.search(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{", ptx):
        return ptx
    ptx = re.sub(r"wgmma\.wait_group\S*\s+\d+;", "", ptx)
    return re.sub(r"wgmma\.commit_group\S*;", r"\g<0>\n\twgmma.wait_group.sync.aligned 0;", ptx)


def _stack_bytes(cubin: bytes) -> int:
    Path("cubin").write_bytes(cubin)
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "cubin"], text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def _for_rocm(source: Any, spec: dict, options: dict) -> tuple[Any, bytes, int]:
    """IREE's HIP driver launches with no dynamic LDS, so the kernel is assembled again to claim its own."""
    arch, name = spec["arch"], spec["name"]
    target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    made, backend = triton.compile(source, target, options), triton.compiler.make_backend(target)
    assembly, count = re.subn(r"(group_segment_fixed_size:?) 0\b", rf"\1 {made.metadata.shared}", made.asm["amdgcn"])
    assert count == 2, "the descriptor and the metadata each state the size of LDS"
    llvm.init_targets()  # a kernel from Triton's cache has not done this
    code = backend.make_hsaco(assembly.replace(_PLACEHOLDER, name), {}, backend.parse_options(options))
    return made, code, int(re.findall(r"private_segment_fixed_size: (\d+)", assembly)[0])


def _compile(kernel: Any, spec: dict) -> tuple[bytes, dict]:
    for_backend = {"cuda": _for_cuda, "rocm": _for_rocm}[spec["backend"]]
    options = {"num_warps": spec["warps"], "num_stages": spec["stages"]}
    unnamed = triton.jit(kernel.fn, repr=lambda _: _PLACEHOLDER)
    made, code, spilled = for_backend(_specialised(unnamed, spec), spec, options)
    header = next(line for line in made.asm["llir"].splitlines() if re.match(r"define .*_kernel void", line))
    parameters = len(re.findall(r" %\w+[,)]", header))
    threads = made.metadata.num_warps * made.metadata.target.warp_size
    sizes = {"shared_bytes": made.metadata.shared, "spilled_bytes": spilled}
    sizes["scratch_bytes"] = getattr(made.metadata, "global_scratch_size", 0)
    sizes["tensor_memory"] = getattr(made.metadata, "tmem_size", 0)
    return code, {"threads": threads, "parameters": parameters, **sizes}


def main(folder: str, module: str, function: str, spec: str, code_file: str, facts_file: str) -> None:
    sys.path.insert(0, folder)
    code, facts = _compile(getattr(importlib.import_module(module), function), json.loads(Path(spec).read_text()))
    Path(code_file).write_bytes(code)
    Path(facts_file).write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
