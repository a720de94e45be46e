"""Weights as `tosa.const`, which hold their elements or name a resource."""

from __future__ import annotations

import math

from scaledmm.core.options import Options
from scaledmm.core.weights import Weight
from scaledmm.errors import InputError
from scaledmm.exporter import constants
from scaledmm.formats import dtypes
from scaledmm.ir import blobs, dialect, tosa
from scaledmm.ir.literals import LARGEST_INLINE
from scaledmm.ir.program import Program, before, replace
from scaledmm.ir.types import Type
from scaledmm.ir.values import emit


def embed_weights(program: Program, options: Options) -> None:
    """A weight of a block-scaled type may name another as its `scales`."""
    keys, apart = dict[str, str](), []
    for operation in program.operations(dialect.WEIGHT):
        names = [operation.attributes[key].value for key in ("name", "scales") if key in operation.attributes]
        type = Type.of(operation.result.type)
        if names[0] not in program.weights:
            raise InputError(f"the IR refers to a weight {names[0]!r} that it does not hold; give the exported program")
        if options.uses_resources and (dtype := _resource_type(type)):
            if names[0] not in keys:
                keys[names[0]] = key = blobs.new_key(program, names[0])
                program.weights[key] = _packed(program.weights[names[0]], dtype, type)
            apart.append((operation, keys[names[0]], type))
        else:
            codes, *scales = (program.weights[name].load() for name in names)
            with before(operation):
                replace(operation, [constants.const(codes, type, *scales)])
    for (operation, _, type), literal in zip(apart, blobs.literals([use[1:] for use in apart]), strict=True):
        with before(operation):
            replace(operation, [emit("tosa.const", [], type, values=literal)])
    tosa.erase_dead(program)


def _resource_type(type: Type) -> dtypes.DType | None:
    """None for what stays in the text: a few elements, booleans, and a type that lists its own scales."""
    is_large = math.prod(size or 0 for size in type.shape) > LARGEST_INLINE
    return tosa.dtype_of(type) if is_large and type.scalar != "i1" else None


def _packed(weight: Weight, dtype: dtypes.DType, type: Type) -> Weight:
    size = blobs.packed_size(math.prod(size or 0 for size in type.shape), dtype)
    return Weight(dtypes.U8, (size,), lambda: blobs.packed(weight.load(), dtype))
