"""A language model's settings and tokenizer, which travel in its TOSA as resources that the module names."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from scaledmm.core.weights import Weight
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import U8
from scaledmm.ir import blobs
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LiteralReader
from scaledmm.ir.program import Program
from scaledmm.ir.types import tensor
from scaledmm.ir.values import attribute
from scaledmm.runtime.llm import settings

_KNOWN = (settings.FILE, *settings.TOKENIZER_FILES)


def pack(program: Program, files: Mapping[str, bytes]) -> None:
    uses = []
    for name, data in files.items():
        key = blobs.new_key(program, name)
        program.weights[key] = Weight(U8, (len(data),), functools.partial(np.frombuffer, data, np.uint8))
        uses.append((key, tensor((len(data),), U8)))
    program.module.operation.attributes[blobs.FILES] = attribute(dict(zip(files, blobs.literals(uses), strict=True)))


def unpack(program: Program, folder: Path) -> dict[str, Path]:
    """Moves the files out of the module and into `folder`."""
    attributes = program.module.operation.attributes
    if blobs.FILES not in attributes:
        return {}
    listed, reader = attributes[blobs.FILES], LiteralReader(program.module, program.weights)
    keys = {item.name: blobs.key_of(item.attr) for item in listed} if isinstance(listed, mlir.DictAttr) else {"": None}
    for name, key in keys.items():
        if name not in _KNOWN or key is None:
            raise InputError(f"{blobs.FILES} may give a resource only for {', '.join(_KNOWN)}; undo its edit")
        (folder / name).write_bytes(reader.resource(key).tobytes())
    del attributes[blobs.FILES]
    return {name: folder / name for name in keys}
