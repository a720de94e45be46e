"""Files of inputs and results: .safetensors, .npy and .npz. Nothing here unpickles, or needs torch."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from scaledmm.core.signature import TensorSpec
from scaledmm.core.weights import Array, Weight
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import BF16, E2M1, F32, TORCH_DTYPES, U8, DType
from scaledmm.runtime import host
from scaledmm.runtime.artifact import safetensors, staging

SUFFIXES = (".safetensors", ".npy", ".npz")
MAX_NPZ_BYTES = 2**34  # an .npz is unpacked in memory
_NUMPY_ERRORS = (ValueError, TypeError, ArithmeticError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
_NPY_HEADER_BYTES = 2**14
# NumPy's files cannot name bfloat16 or a low-precision float. They hold its bits as these types.
_UNNAMED = DType("a low-precision float of ml_dtypes", "ui8", "uint8", "")
_BITS = {"|V1": _UNNAMED, "<u2": BF16, "|V2": BF16}
_NATIVE = {np.dtype(dtype.numpy).str: dtype for dtype in TORCH_DTYPES if dtype.name == dtype.numpy}


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not a file of tensors; its name must end in one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()


def read(path: Path) -> dict[str, Weight]:
    """By name; the one array of an .npy file has the name "". All but an .npz is mapped, not copied."""
    suffix = check_suffix(path)
    contents = safetensors.map_file(path)
    if suffix == ".safetensors":
        return safetensors.parse(contents, str(path)).tensors
    return {"": _npy(contents, str(path))} if suffix == ".npy" else _npz(path)


def read_inputs(paths: Sequence[Path], specs: Sequence[TensorSpec]) -> list[Array]:
    """A model's inputs in order, as arrays of `dtype.numpy`. Arrays without names go to the inputs that are left."""
    named: dict[str, tuple[Path, Weight]] = {}
    unnamed = []
    for path in paths:
        for name, tensor in read(path).items():
            if name in named:
                raise InputError(f"input {name!r} is in both {named[name][0]} and {path}")
            if name:
                named[name] = path, tensor
            else:
                unnamed.append((path, tensor))
    names = [spec.name for spec in specs]
    left = [name for name in names if name not in named]
    if len(left) != len(unnamed) or not named.keys() <= set(names):
        held = ", ".join([*map(repr, named), *(f"the array of {path}" for path, _ in unnamed)]) or "nothing"
        wanted = ", ".join(f"{spec.name!r} ({spec})" for spec in specs) or "nothing"
        raise InputError(f"the model takes {wanted}, but was given {held}; name each tensor as the model does")
    named.update(zip(left, unnamed, strict=True))
    return [_as_input(*named[spec.name], spec) for spec in specs]


def write(path: Path, tensors: Mapping[str, Weight]) -> None:
    """A failure leaves an earlier file whole."""
    suffix = check_suffix(path)
    if suffix == ".npy" and len(tensors) != 1:
        raise InputError(f"an .npy file holds one tensor, not {len(tensors)}; write an .npz or a .safetensors file")
    with staging.replacing_file(path) as staged, staged.open("wb") as file:
        if suffix == ".safetensors":
            file.write(safetensors.header(tensors, {}))
            file.writelines(safetensors.data(tensors))
        elif suffix == ".npy":
            np.save(file, _for_numpy(*tensors.values()), allow_pickle=False)
        else:
            np.savez(file, **{name: _for_numpy(tensor) for name, tensor in tensors.items()})


def in_memory(dtype: DType, array: Array) -> Weight:
    """`array` holds the values or their bits."""
    return Weight(dtype, array.shape, lambda: array.view(dtype.numpy))


def _for_numpy(tensor: Weight) -> Array:
    """bfloat16 is widened, exactly, so that nobody takes its bits for numbers. Low-precision floats stay bytes."""
    array = tensor.load()
    return (array.astype(np.uint32) << 16).view(np.float32) if tensor.dtype is BF16 else array


def _as_input(path: Path, tensor: Weight, spec: TensorSpec) -> Array:
    untyped = path.suffix.lower() != ".safetensors"
    bytes_allowed = spec.dtype.low_precision and (untyped or spec.dtype is E2M1)
    if tensor.dtype is _UNNAMED and spec.dtype is E2M1:
        raise InputError(f"{path}: input {spec.name!r} has a value to a byte; save FP4 packed in pairs, as uint8")
    if tensor.dtype.safetensors == spec.dtype.safetensors or (tensor.dtype in (U8, _UNNAMED) and bytes_allowed):
        return tensor.load()
    if untyped and (tensor.dtype, spec.dtype) == (F32, BF16):
        bits = tensor.load().view(np.uint32)
        if not np.any(bits & 0xFFFF):
            return np.asarray(bits >> 16).astype(np.uint16)
    raise InputError(f"{path}: {host.wrong_dtype(tensor.dtype.name, spec)}")


def _npy(contents: safetensors.Contents, what: str) -> Weight:
    """A view of `contents`. `np.load` would ignore what follows an array, and have the user allow pickles."""
    # ml_dtypes' float8_e5m2 is saved as `<f1`, a type that NumPy cannot read back.
    stream = io.BytesIO(contents[:_NPY_HEADER_BYTES].replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, stored = read_header(stream)
    except _NUMPY_ERRORS:
        raise InputError(f"{what} is not a NumPy array file, or its header is damaged") from None
    dtype = {**_NATIVE, **_BITS}.get(stored.newbyteorder("<").str)
    if dtype is None or stored.names:
        held = "Python objects, which are never unpickled" if stored.hasobject else stored
        raise InputError(f"{what} holds {held}; save an array of one of the model's types")
    if (size := stream.tell() + math.prod(shape) * stored.itemsize) != len(contents):
        raise InputError(f"{what} has {len(contents):,} bytes, but its header makes that {size:,}; save it again")
    safetensors.check_shape(shape, what)
    bits = np.frombuffer(contents, np.dtype(dtype.numpy).newbyteorder(stored.byteorder), offset=stream.tell())
    return in_memory(dtype, bits.reshape(shape, order="F" if column_major else "C").astype(dtype.numpy, copy=False))


def _npz(path: Path) -> dict[str, Weight]:
    tensors = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_NPZ_BYTES >> 30} GiB; use a .safetensors file")
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                tensors[name] = _npy(archive.read(member), f"{path}: {name!r}")
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is cut short, or is not an .npz file ({error}); save it again") from None
    return tensors
