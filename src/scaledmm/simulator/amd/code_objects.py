"""A code object as the loader sees it: its segments, its instructions, and each kernel's descriptor and metadata.

The formats are those of LLVM's "User Guide for AMDGPU Backend".
"""

import functools
import io
import re
import struct
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from elftools.elf.elffile import ELFFile

from scaledmm import subprocesses
from scaledmm.simulator import tools
from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.memory import Array, KernelFaultError

_LINE = re.compile(r"^\t(.*?)// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)


@dataclass(frozen=True)
class Descriptor:
    lds_bytes: int
    scratch_bytes: int
    entry: int
    resources_1: int
    resources_2: int
    properties: int
    preloaded_words: int  # of the arguments, which then arrive in scalar registers


@dataclass(frozen=True)
class Kernel:
    code: "CodeObject"
    metadata: dict
    descriptor: Descriptor

    @property
    def arguments(self) -> list[dict[str, Any]]:
        return self.metadata.get(".args", [])


class CodeObject:
    def __init__(self, image: bytes) -> None:
        elf: Any = ELFFile(io.BytesIO(image))
        note = next(note for note in elf.get_section_by_name(".note").iter_notes() if note["n_name"] == "AMDGPU")
        metadata = msgpack.unpackb(note["n_descdata"])
        self.arch = re.findall(r"gfx\w+", metadata["amdhsa.target"])[0]
        self.rdna = len(self.arch) == len("gfx1100")
        self.segments = _segments(elf)
        self.instructions: dict[int, Instruction] = {}  # those that have run, by address
        table = list((elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")).iter_symbols())
        symbols = {symbol.name: symbol["st_value"] for symbol in table}
        self._functions = [
            (symbol.name, symbol["st_value"], symbol["st_value"] + symbol["st_size"])
            for symbol in table
            if symbol["st_info"]["type"] == "STT_FUNC"
        ]
        self.kernels = {
            kernel[".name"]: Kernel(self, kernel, self._descriptor(symbols[kernel[".symbol"]]))
            for kernel in metadata["amdhsa.kernels"]
        }

    def _descriptor(self, address: int) -> Descriptor:
        lds, scratch, entry, first, second, properties, preload = struct.unpack_from(
            "<II8xq24xIIHH", self.segments.data, address
        )
        return Descriptor(lds, scratch, address + entry, first, second, properties, preload & 127)

    @functools.cached_property
    def assembly(self) -> str:
        # Without this feature, the disassembler drops which half of a register an RDNA 4 instruction uses.
        features, script = "+real-true16" * self.rdna, Path(__file__).with_name("disassembler.py")
        with tempfile.NamedTemporaryFile() as file:
            self.segments.tofile(file.name)
            arguments = [tools.find("rocm-llvm-python"), self.arch, features, file.name]
            arguments += [part for function in self._functions for part in function]
            done = subprocesses.run([sys.executable, "-I", "-S", script, *map(str, arguments)])
        return tools.output_of(done, "disassembling")

    @functools.cached_property
    def _lines(self) -> dict[int, tuple[str, str]]:
        return {int(address, 16): (line, words) for line, address, words in _LINE.findall(self.assembly)}

    def instruction_at(self, address: int) -> Instruction:
        if address not in self.instructions:
            if address not in self._lines:
                raise KernelFaultError(f"no instruction starts at {address:#x}")
            line, words = self._lines[address]
            self.instructions[address] = Instruction(line, [int(word, 16) for word in words.split()])
        return self.instructions[address]


def _segments(elf: Any) -> Array:
    """The bytes as they lie in memory, from address 0."""
    loaded = list(elf.iter_segments("PT_LOAD"))
    memory = np.zeros(max(segment["p_vaddr"] + segment["p_memsz"] for segment in loaded), np.uint8)
    for segment in loaded:
        memory[segment["p_vaddr"] :][: segment["p_filesz"]] = np.frombuffer(segment.data(), np.uint8)
    return memory


load = functools.lru_cache(maxsize=16)(CodeObject)
