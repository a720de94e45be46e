"""Reads the contents of tensor literals. The bindings expose no buffer for bfloat16 or the low-precision floats."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping

import numpy as np

from scaledmm.core.weights import Array, Weight, number_type
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import DType
from scaledmm.ir import blobs
from scaledmm.ir.bindings import mlir

_LITERAL = re.compile(r"dense(?P<resource>_resource)?<(?P<body>.*)> : (?:tensor|vector)<", re.DOTALL)
_RESOURCE = re.compile(r'^\s+(?P<name>"[^"]*"|[\w.$-]+): "0x(?P<hex>[0-9A-Fa-f]*)"', re.MULTILINE)
LARGEST_INLINE = 16  # elements; a literal this small may be a shape or an index that IREE has to see
_ALIGNMENT_BYTES = 4  # what a resource starts with


class LiteralReader:
    def __init__(self, module: mlir.Module, weights: Mapping[str, Weight] = {}) -> None:
        """`weights` has the resources that MLIR was not given."""
        self._module, self._weights = module, weights
        self.resource = functools.cache(self._resource)

    def read(self, literal: mlir.Attribute, dtype: DType) -> Array:
        """The elements as `dtype.numpy`, in the literal's shape. An FP4 element takes a whole byte here."""
        shape = tuple(mlir.ShapedType(literal.type).shape)
        match = _LITERAL.match(str(literal))
        if match is None:
            raise InputError(f"a constant is written as {str(literal)[:40]}...; only dense constants can be read")
        body = match["body"]
        if match["resource"]:
            flat = blobs.unpacked(self.resource(body), dtype, math.prod(shape))
        elif body.startswith('"0x') and dtype.numpy != "bool":
            flat = np.frombuffer(bytes.fromhex(body[3:-1]), dtype.numpy)
        elif body.startswith('"0x'):
            flat = np.array(list(literal), bool)
        else:
            flat = np.array([_element(token, dtype) for token in re.findall(r"[^\s,\[\]]+", body)], dtype.numpy)
        if flat.size not in (1, math.prod(shape)):
            raise InputError(f"a constant of shape {list(shape)} holds {flat.size} elements")
        return np.broadcast_to(flat.reshape(()), shape) if flat.size == 1 else flat.reshape(shape)

    def _resource(self, key: str) -> Array:
        if key in self._weights:
            return self._weights[key].load()
        if key not in self._resources:
            raise InputError(
                f"the constant {key} has no data; print the module without eliding its resources, "
                "or put the .resources file that was written with it beside it, under the same name"
            )
        return np.frombuffer(bytes.fromhex(self._resources[key]), np.uint8, offset=_ALIGNMENT_BYTES)

    @functools.cached_property
    def _resources(self) -> dict[str, str]:
        text = self._module.operation.get_asm(print_generic_op_form=True).partition("\n{-#")[2]
        return {match["name"]: match["hex"] for match in _RESOURCE.finditer(text)}


def _element(token: str, dtype: DType) -> Array:
    storage = np.dtype(dtype.numpy)
    if dtype.encoding is None:
        return np.array({"true": 1, "false": 0}.get(token) if token.isalpha() else int(token, 0)).astype(storage)
    if token.startswith("0x"):
        return np.array(int(token, 16), f"u{storage.itemsize}").view(storage)
    return np.array(float(token)).astype(number_type(dtype)).view(storage)
