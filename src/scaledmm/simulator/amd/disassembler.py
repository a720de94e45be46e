"""Disassembles AMD's machine code with the LLVM that AMD ships for Python.

This is a script for a child process, because a second LLVM cannot share one with the compilers'. It prints each
instruction as llvm-objdump does:

    python disassembler.py LIBRARY ARCHITECTURE FEATURES FILE [NAME START END]...
"""

import ctypes
import struct
import sys
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

_ZERO = 0x80  # the constant, as a source


def _spellings(code: bytes) -> Iterator[bytes]:
    """Newer assemblers fill the unused sources of RDNA's VOP3 with the constant 0, where this LLVM knows only zeros."""
    yield code
    (sources,) = struct.unpack("<I", code[4:8].ljust(4))
    for shift in (18, 9, 0):
        if sources >> shift & 0x1FF != _ZERO:
            return
        sources ^= _ZERO << shift
        yield code[:4] + struct.pack("<I", sources) + code[8:]


def main(library: str, architecture: str, features: str, file: str, *functions: str) -> None:
    llvm, code, text = ctypes.CDLL(library), Path(file).read_bytes(), ctypes.create_string_buffer(512)
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    create, read = llvm.LLVMCreateDisasmCPUFeatures, llvm.LLVMDisasmInstruction
    create.restype, create.argtypes = c_void_p, [c_char_p, c_char_p, c_char_p, c_void_p, c_int, c_void_p, c_void_p]
    read.restype, read.argtypes = c_size_t, [c_void_p, c_char_p, c_uint64, c_uint64, c_char_p, c_size_t]
    context = create(b"amdgcn-amd-amdhsa", architecture.encode(), features.encode(), None, 0, None, None)
    lines = []
    for name, start, end in zip(functions[::3], functions[1::3], functions[2::3], strict=True):
        lines.append(f"<{name}>:")
        address = int(start)
        while address < int(end):
            piece = code[address : address + 32]
            sizes = (read(context, each, len(each), address, text, len(text)) for each in _spellings(piece))
            size = next(filter(None, sizes), 0)
            words = "".join(f" {word:08X}" for (word,) in struct.iter_unpack("<I", piece[: size or 4]))
            lines.append(f"\t{text.value.decode().strip() if size else 'undecoded'} // {address:012X}:{words}")
            address += size or 4
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
