"""The safetensors format, with the FP4 and E8M0 types that `safetensors.numpy` cannot load, and without torch."""

from __future__ import annotations

import functools
import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scaledmm.core import documents, records
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import TORCH_DTYPES, U8

ALIGNMENT = 64  # IREE uses memory in place only at this alignment
MAX_RANK = 32
MAX_ELEMENTS = 2**48
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**24
_METADATA = "__metadata__"
_DTYPES = {dtype.safetensors: dtype for dtype in TORCH_DTYPES}

Contents = mmap.mmap | bytes


@dataclass(frozen=True)
class Archive:
    tensors: dict[str, Weight]  # each loads as a read-only view of the file
    metadata: dict[str, str]
    data_offset: int


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, ...]


def map_file(path: Path) -> Contents:
    """The file's bytes, read-only and not copied. They outlive a rename or a deletion of the file."""
    with documents.open_file(path) as file:
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
        except OSError as error:
            raise InputError(f"cannot map {path} into memory: {error.strerror}") from None


def read(path: Path) -> Archive:
    return parse(map_file(path), str(path))


def parse(contents: Contents, what: str) -> Archive:
    if contents[:24] == b"version https://git-lfs.":
        raise InputError(f"{what} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
    if start > min(len(contents), documents.MAX_BYTES):
        raise InputError(f"{what} is cut short in its header, or is not a safetensors file; copy it again")
    header = documents.parse_json(contents[_LENGTH_BYTES:start], f"the header of {what}")
    metadata = records.decode(dict[str, str], header.pop(_METADATA, None) or {}, f"the metadata of {what}")
    entries = records.decode(dict[str, _Entry], header, f"the header of {what}", ignore_unknown=True)
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        tensors[name] = _view(contents, start + end, entry, f"{what}: tensor {name!r}")
        if entry.data_offsets != (end, end + tensors[name].nbytes):
            raise InputError(f"{what}: the offsets of tensor {name!r} do not fit its shape, or the tensor before it")
        end = entry.data_offsets[1]
    if start + end != len(contents):
        state = "is cut short" if start + end > len(contents) else "has bytes after its last tensor"
        raise InputError(f"{what} {state}: it has {len(contents):,} bytes, not {start + end:,}; copy it again")
    return Archive({name: tensors[name] for name in entries}, metadata, start)


def check_shape(shape: tuple[int, ...], what: str) -> None:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InputError(f"{what} has an impossible shape")


def _view(contents: Contents, offset: int, entry: _Entry, what: str) -> Weight:
    dtype, shape = _DTYPES.get(entry.dtype), entry.shape
    if dtype is None:
        raise InputError(f"{what} has the type {entry.dtype!r}; the known ones are {', '.join(_DTYPES)}")
    check_shape(shape, what)
    if dtype.per_byte > 1:
        if not shape or shape[-1] % dtype.per_byte:
            raise InputError(f"{what} is {entry.dtype} of shape {list(shape)}; its last size must be even")
        shape = (*shape[:-1], shape[-1] // dtype.per_byte)
    return Weight(dtype, shape, functools.partial(np.ndarray, shape, dtype.numpy, contents, offset))


def aligned(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """Starts every tensor at a multiple of ALIGNMENT. The format allows no gaps, so small tensors fill them."""
    padded: dict[str, Weight] = {}
    gap = 0
    for index, (name, tensor) in enumerate(tensors.items()):
        if gap:
            filler = f"__padding.{index}"
            while filler in tensors:
                filler = f"_{filler}"
            padded[filler] = Weight(U8, (gap,), functools.partial(np.zeros, gap, np.uint8))
        padded[name], gap = tensor, -tensor.nbytes % ALIGNMENT
    return padded


def is_padding(name: str) -> bool:
    return name.startswith("__") and name.lstrip("_").startswith("padding.")


def header(tensors: Mapping[str, Weight], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data, padded to a multiple of ALIGNMENT."""
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        per_byte = 1 if tensor.dtype.safetensors == U8.safetensors else tensor.dtype.per_byte
        shape = [int(size) for size in (*tensor.shape[:-1], *(size * per_byte for size in tensor.shape[-1:]))]
        dtype = tensor.dtype.safetensors if shape or per_byte == 1 else U8.safetensors
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    # IREE's reader compares names without decoding their escapes.
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def data(tensors: Mapping[str, Weight]) -> Iterator[memoryview]:
    """All that comes after the header, in pieces, with one tensor in memory at a time."""
    for name, tensor in tensors.items():
        yield from _pieces(name, tensor, tensor.load())


def _pieces(name: str, tensor: Weight, array: Array) -> Iterator[memoryview]:
    assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype.numpy), (
        f"{name} loads as {array.dtype}{array.shape}"
    )
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    for start in range(0, len(flat), _CHUNK_BYTES):
        yield flat[start : start + _CHUNK_BYTES]
