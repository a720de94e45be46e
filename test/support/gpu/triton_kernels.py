"""Runs a kernel just as Triton compiled it, with neither scaledmm nor IREE involved."""

import re

import numpy as np
import triton

from scaledmm.simulator import amd, ptx
from scaledmm.simulator.memory import Memory

_GAP = 256
_TYPES = {
    **{"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"},
    **{"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16"},
    **{"int64": "i64", "int32": "i32", "int16": "i16", "uint8": "u8"},
}


class Compiled:
    """`kernel` takes a pointer for each of `arrays`, and then `constants`."""

    def __init__(self, kernel, arch, arrays, constants, **options):
        types = [f"*{_TYPES[array.dtype.name]}" for array in arrays] + ["constexpr"] * len(constants)
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(arrays))}
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
        self._nvidia = arch.startswith("sm_")
        hardware = ("cuda", int(arch[3:])) if self._nvidia else ("hip", arch)
        target = triton.backends.compiler.GPUTarget(*hardware, 64 if arch.startswith("gfx9") else 32)
        self._made = triton.compile(source, target, options)
        self.assembly = self._made.asm["ptx" if self._nvidia else "amdgcn"]
        self.matrix_instructions = set(
            re.findall(r"\s(v_(?:mfma|wmma)\w+|(?:wgmma\.|tcgen05\.)?mma[._]\S+)", self.assembly)
        )

    def run(self, arrays, programs=1):
        """The arrays as the kernel leaves them."""
        ends = np.cumsum([_GAP, *((array.nbytes // _GAP + 2) * _GAP for array in arrays)])
        memory, copies = Memory(*np.zeros((2, ends[-1]), np.uint8)), []
        for start, array in zip(ends, arrays, strict=False):
            memory.live[start : start + array.nbytes] = 1
            copies.append(memory.data[start : start + array.nbytes].view(array.dtype).reshape(array.shape))
            copies[-1][...] = array
        facts, no_scratch = self._made.metadata, [0, 0]
        block, values = (facts.num_warps * facts.target.warp_size, 1, 1), [*map(int, ends[:-1]), *no_scratch]
        vendor, image = (ptx, self._made.asm["ptx"].encode()) if self._nvidia else (amd, self._made.asm["hsaco"])
        vendor.launch(image, facts.name, (programs, 1, 1), block, facts.shared, values, memory)
        return copies
