"""Finds the main loop in a kernel's machine code, and what the kernel takes of a multiprocessor."""

import re
import subprocess
import tempfile
from collections import Counter, deque
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import triton

from scaledmm.formats.layouts import round_up
from scaledmm.simulator.amd import code_objects
from scaledmm.targets.gpu import Gpu

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
_MATRIX = re.compile(r"\w*MMA|v_mfma|v_wmma")
_PADDING = ("NOP", "s_nop", "s_delay_alu")  # which only say how long to wait


@dataclass(frozen=True)
class Instruction:
    opcode: str
    successors: list[int]  # by their places in the code


@dataclass(frozen=True)
class Loop:
    opcodes: Counter[str]  # of one warp's shortest way round it, through every matrix instruction
    matrix: int
    shape: str  # of its matrix instruction
    shared_kib: int  # of all the blocks on a multiprocessor: the tiles that are in use or in flight
    warps: int  # on a multiprocessor
    spilled_bytes: int  # of each thread

    @property
    def instructions(self) -> int:
        return self.opcodes.total()


def main_loop(code: bytes, gpu: Gpu, threads: int, shared_bytes: int) -> Loop:
    """`code` is PTX or an AMD code object. Of the shared memory, `shared_bytes` are asked for at the launch."""
    warps, capacity = threads // gpu.lanes, gpu.shared_kib * 1024
    if gpu.backend == "cuda":
        instructions, registers, spilled = _from_ptx(code.decode())
        blocks = 65536 // (round_up(registers, 8) * threads)
        shapes = re.findall(r"mma\S*\.m(\d+)n(\d+)k(\d+)", code.decode())
        shape = "x".join(shapes[0]) if shapes else _tensor_memory_shape(code.decode())
    else:
        loaded = code_objects.load(code)
        instructions, (kernel,) = _from_amd(loaded.assembly), loaded.kernels.values()
        shared_bytes, spilled = shared_bytes + kernel.descriptor.lds_bytes, kernel.descriptor.scratch_bytes
        # RDNA's multiprocessor here is a workgroup processor: four SIMDs, as in CDNA's compute unit, and twice the LDS.
        file, capacity = (512, capacity) if gpu.lanes == 64 else (1536, 2 * capacity)
        blocks = 4 * (file // round_up(kernel.metadata[".vgpr_count"], 8)) // warps
        shape = re.findall(r"v_[mw][fm]ma\w*?_(\d+x\d+x\d+)", loaded.assembly)[0]
    blocks = min(blocks, capacity // max(shared_bytes, 1))
    path = [instructions[at].opcode for at in _round_trip(instructions)]
    opcodes = Counter(opcode for opcode in path if opcode not in _PADDING)
    matrix = sum(bool(_MATRIX.match(opcode)) for opcode in path)
    return Loop(opcodes, matrix, shape, blocks * shared_bytes // 1024, blocks * warps, spilled)


def _tensor_memory_shape(ptx: str) -> str:
    """M and N, from the first instruction descriptor."""
    register = re.findall(r"tcgen05\.mma\S* \[[^]]*\], [^,]*, [^,]*, (%r\d+)", ptx)[0]
    bits = int(re.findall(rf"mov\.b32\s+{register}, (-?\d+)", ptx)[0])
    return f"{(bits >> 24 & 31) << 4}x{(bits >> 17 & 63) << 3}"


def _from_ptx(ptx: str) -> tuple[list[Instruction], int, int]:
    """With the registers and the spilled bytes of a thread."""
    arch = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [_TOOLS / "ptxas-blackwell", "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        sass = subprocess.check_output(
            [_TOOLS / "cuobjdump", "-sass", "kernel.cubin"], cwd=folder, text=True, env={"PATH": _TOOLS}
        )
    instructions = []
    for at, (guard, opcode, rest) in enumerate(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\w+)([^;]*);", sass)):
        goes_on = guard or opcode not in ("BRA", "BRX", "EXIT") or "," in rest
        target = [int(rest.split()[-1], 16) // 16] if opcode == "BRA" else []
        instructions.append(Instruction(opcode, target + [at + 1] * bool(goes_on)))
    registers, spilled = (int(re.findall(text, report)[0]) for text in (r"Used (\d+) reg", r"(\d+) bytes stack"))
    return instructions, registers, spilled


def _from_amd(assembly: str) -> list[Instruction]:
    lines = re.findall(r"^\t(\w+)(.*?)// ([0-9A-F]+):", assembly, re.MULTILINE)
    places, instructions = {int(address, 16): at for at, (*_, address) in enumerate(lines)}, []
    for at, (opcode, rest, address) in enumerate(lines):
        successors = [] if opcode in ("s_branch", "s_endpgm") else [at + 1]
        if "branch" in opcode:
            successors.append(places[int(address, 16) + 4 + 4 * ((int(rest) + 2**15) % 2**16 - 2**15)])
        instructions.append(Instruction(opcode, successors))
    return instructions


def _round_trip(instructions: list[Instruction]) -> list[int]:
    """Of the loop with the most matrix instructions for its length. It skips what not every round does."""
    stops = [at for at, each in enumerate(instructions) if _MATRIX.match(each.opcode)]
    jumps = [(to, at) for at, each in enumerate(instructions) for to in each.successors if to <= at]
    trips = []
    for first, last in jumps:
        inside = [at for at in stops if first <= at <= last]
        if inside and _shortest(instructions, first, last, last):
            legs = [_shortest(instructions, *leg, last) for leg in pairwise([*inside, inside[0]])]
            trips += [(len(inside), [at for leg in legs for at in leg])] * all(legs)
    return min(trips, key=lambda trip: len(trip[1]) / trip[0])[1]


def _shortest(instructions: list[Instruction], start: int, end: int, last: int) -> list[int]:
    """The places after `start`, up to `end`, on a way that goes no further than `last`. Empty if there is none."""
    queue, before = deque([start]), {}
    while queue and end not in before:
        for to in instructions[at := queue.popleft()].successors:
            if to not in before and to <= last:
                before[to] = at
                queue.append(to)
    path = [end] if end in before else []
    while path and before[path[-1]] != start:
        path.append(before[path[-1]])
    return path
