"""A code object as the loader sees it: its segments, its instructions, and each kernel's descriptor and metadata.

The formats are those of LLVM's "User Guide for AMDGPU Backend".
"""

import functools
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass

import numpy as np
import yaml

from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.memory import KernelFaultError

LLVM_VERSION = 22
_LINE = re.compile(r"^\t(.*?)// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
_LOADED_SEGMENT = 1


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
    def arguments(self):
        return self.metadata.get(".args", [])


def _llvm(tool, image, *flags):
    program = shutil.which(f"llvm-{tool}-{LLVM_VERSION}")
    assert program, f"running AMD code objects needs the package llvm-{LLVM_VERSION}"
    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        return subprocess.run([program, *flags, file.name], capture_output=True, text=True, check=True).stdout


class CodeObject:
    def __init__(self, image):
        self._image, self._instructions = image, {}
        text = _llvm("readelf", image, "--notes", "--dyn-syms")
        metadata = yaml.load(text[text.index("---\n") : text.rindex("\n...")], yaml.CSafeLoader)
        self.arch = re.search(r"gfx\w+", metadata["amdhsa.target"])[0]
        self.rdna = len(self.arch) == len("gfx1100")
        self.segments = _segments(image)
        symbols = {name: int(at, 16) for at, name in re.findall(r"^ +\d+: (\w+) .* (\S+\.kd)$", text, re.MULTILINE)}
        self.kernels = {
            kernel[".name"]: Kernel(self, kernel, self._descriptor(symbols[kernel[".symbol"]]))
            for kernel in metadata["amdhsa.kernels"]
        }

    def _descriptor(self, address):
        lds, scratch, entry, first, second, properties, preload = struct.unpack_from(
            "<II8xq24xIIHH", self.segments, address
        )
        return Descriptor(lds, scratch, address + entry, first, second, properties, preload & 127)

    @functools.cached_property
    def assembly(self):
        # Without this feature, the disassembler drops which half of a register an RDNA 4 instruction uses.
        return _llvm("objdump", self._image, "--disassemble", *["--mattr=+real-true16"] * self.rdna)

    @functools.cached_property
    def _lines(self):
        return {int(address, 16): (line, words) for line, address, words in _LINE.findall(self.assembly)}

    def instruction_at(self, address):
        if address not in self._instructions:
            if address not in self._lines:
                raise KernelFaultError(f"no instruction starts at {address:#x}")
            line, words = self._lines[address]
            self._instructions[address] = Instruction(line, [int(word, 16) for word in words.split()])
        return self._instructions[address]


def _segments(image):
    """The bytes as they lie in memory, from address 0."""
    table, count = struct.unpack_from("<32xQ16xH", image)
    headers = [struct.unpack_from("<I4xQQ8xQQ8x", image, table + 56 * n) for n in range(count)]
    loaded = [header[1:] for header in headers if header[0] == _LOADED_SEGMENT]
    memory = np.zeros(max(address + size for _, address, _, size in loaded), np.uint8)
    for offset, address, stored, _ in loaded:
        memory[address : address + stored] = np.frombuffer(image, np.uint8, stored, offset)
    return memory


load = functools.lru_cache(maxsize=16)(CodeObject)
