"""Gives a loaded shared library a second name, in this process alone.

IREE opens `libcuda.so` and `libamdhip64.so`, which containers and pip packages often have only with a version after
them. The dynamic loader first looks among loaded libraries for that SONAME, and finds a library's symbols in its
dependencies too. So an empty library with the one name, which depends on the other, is enough.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from pathlib import Path

_HEADER, _SEGMENT, _ENTRY = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ"), struct.Struct("<qQ")
_SHARED_OBJECT, _READ_WRITE, _PAGE, _SYMBOL_BYTES = 3, 6, 1 << 16, 24
_LOAD, _DYNAMIC, _GNU_STACK = 1, 2, 0x6474E551
_NULL, _NEEDED, _STRTAB, _SYMTAB, _STRSZ, _SONAME = 0, 1, 5, 6, 10, 14


@functools.cache
def add(name: str, library: str) -> None:
    """From now on, `dlopen(name)` gives the symbols of `library`."""
    if name != library:
        file = os.memfd_create(name)  # never closed, as the loader would take a later file at its path for this one
        os.write(file, _empty_library(name, library))
        ctypes.CDLL(f"/proc/self/fd/{file}")


def _empty_library(name: str, needed: str) -> bytes:
    """A 64-bit ELF file: its header, three segments, the dynamic section, the null symbol, and the names."""
    with Path("/proc/self/exe").open("rb") as python:
        identity, _, machine, *_ = _HEADER.unpack(python.read(_HEADER.size))
    names = f"\0{name}\0{needed}\0".encode()
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + 6 * _ENTRY.size
    names_at = symbols_at + _SYMBOL_BYTES
    entries = {_SONAME: 1, _NEEDED: len(name) + 2, _SYMTAB: symbols_at, _STRTAB: names_at, _STRSZ: len(names), _NULL: 0}
    segments = {_LOAD: (0, names_at + len(names)), _DYNAMIC: (dynamic_at, symbols_at - dynamic_at), _GNU_STACK: (0, 0)}
    sizes = (_HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
    parts = [_HEADER.pack(identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, 0, *sizes)]
    parts += [_SEGMENT.pack(kind, _READ_WRITE, at, at, at, size, size, _PAGE) for kind, (at, size) in segments.items()]
    parts += [_ENTRY.pack(*entry) for entry in entries.items()]
    return b"".join(parts) + bytes(_SYMBOL_BYTES) + names
