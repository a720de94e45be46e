"""The data of a `dense_resource` literal, kept out of MLIR so that one weight at a time is in memory.

`dense_resource<KEY>` stands for the bytes of `Program.weights[KEY]`. In a file they follow the module, or stand beside
it, as a section of MLIR's own syntax. Arm's serialiser copies such bytes as they are, so FP4 and FP6 are packed.
"""

from __future__ import annotations

import dataclasses
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from scaledmm.core.weights import Array, Weight
from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.packing import packed_array, unpacked_array
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.types import Type

OPENING = b"{-# // Resources written by scaledmm."
FILES = "scaledmm.files"  # of the module: by name, the files that a language model needs beside its functions
_ALIGNMENT = b"40000000"  # 64, which MLIR wants before the data
_PIECE_BYTES = 2**22
_KEY = re.compile(r'dense_resource<(?P<key>"[^"]*"|[^>]*)>')


def beside(module: Path) -> Path:
    return module.with_suffix(".resources")


def key_of(literal: mlir.Attribute) -> str | None:
    """None unless it is a resource, which the bindings do not tell by its class."""
    found = None if isinstance(literal, mlir.DenseElementsAttr) else _KEY.match(str(literal))
    return found["key"] if found else None


def key_in(constant: mlir.Operation) -> str | None:
    """Of a `tosa.const`. The bindings cannot hold every literal of TOSA's own types, so those are read as text."""
    if "!tosa." not in str(constant.result.type):
        return key_of(constant.attributes["values"])
    found = _KEY.search(str(constant.get_asm(print_generic_op_form=True, use_local_scope=True)))
    return found["key"] if found else None


def named(program: Program) -> dict[str, Weight]:
    """The weights that the module's resources stand for."""
    keys = list(map(key_in, program.operations("tosa.const")))
    if FILES in (attributes := program.module.operation.attributes):
        keys += [key_of(item.attr) for item in attributes[FILES]]
    return {key: program.weights[key] for key in keys if key and key in program.weights}


def new_key(program: Program, name: str) -> str:
    """MLIR may add a suffix to a key. The number in front keeps that from ever making another's."""
    return f"r{len(program.weights)}.{re.sub(r'[^A-Za-z0-9_.]', '_', name)}"


def literals(uses: Sequence[tuple[str, Type]]) -> list[mlir.Attribute]:
    """For each key and type. They are parsed together, since each parse would rename the keys of those before it."""
    return list(mlir.Attribute.parse(f"[{', '.join(f'dense_resource<{key}> : {type}' for key, type in uses)}]"))


def _width(dtype: DType) -> int:
    """The bits of an element that is at most a byte; 8 for any other."""
    return min(8, dtype.encoding.magnitude_bits + 1) if dtype.encoding else 8


def packed(codes: Array, dtype: DType) -> Array:
    """A resource's bytes, from one code an element. The first element has the lowest bits."""
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint8)
    narrow = dataclasses.replace(dtype, bits=_width(dtype))
    if narrow.group == 1:
        return flat
    return packed_array(np.pad(flat, (0, -len(flat) % narrow.group)), narrow)[: packed_size(len(flat), dtype)]


def unpacked(data: Array, dtype: DType, count: int) -> Array:
    """The inverse of `packed`. Other tools give each narrow element a byte, which the size shows."""
    narrow = dataclasses.replace(dtype, bits=_width(dtype))
    if narrow.group == 1 or len(data) != packed_size(count, dtype):
        return data[: len(data) - len(data) % np.dtype(dtype.numpy).itemsize].view(dtype.numpy)
    return unpacked_array(np.pad(data, (0, -len(data) % narrow.stored_size(narrow.group))), narrow)[:count]


def packed_size(count: int, dtype: DType) -> int:
    return -(-count * np.dtype(dtype.numpy).itemsize * _width(dtype) // 8)


def section(blobs: Mapping[str, Weight]) -> Iterator[bytes]:
    """In pieces."""
    yield OPENING + b"\n  dialect_resources: {\n    builtin: {"
    for index, (key, weight) in enumerate(blobs.items()):
        yield f'{"," * bool(index)}\n      {key}: "0x'.encode() + _ALIGNMENT
        data = weight.load()
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES].tobytes().hex().encode()
        yield b'"'
    yield b"\n    }\n  }\n#-}\n"


def read_section(contents: mmap.mmap | bytes, start: int, file: Path) -> dict[str, Weight]:
    """Of the section that opens at `start`. Each blob is read when it is loaded."""

    def blob(first: int, last: int) -> Weight:
        def load() -> Array:
            try:
                return np.frombuffer(bytes.fromhex(contents[first:last].decode()), np.uint8)
            except ValueError:
                raise InputError(f"{file} has a resource that is not hexadecimal; copy the file again") from None

        return Weight(dtypes.U8, ((last - first) // 2,), load)

    found = {}
    while (quote := contents.find(b'"0x', start)) >= 0 and (end := contents.find(b'"', quote + 1)) >= 0:
        key = contents[start:quote].rstrip(b": \t\r\n").split()[-1].decode(errors="replace")
        found[key], start = blob(quote + len(b'"0x' + _ALIGNMENT), end), end + 1
    if not contents[start:].rstrip().endswith(b"#-}"):
        raise InputError(f"{file} is cut short, or goes on after its resources; copy it again")
    return found
