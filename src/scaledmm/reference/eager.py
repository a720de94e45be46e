"""Both aten ops on a CPU: PyTorch's own kernel wherever it runs, and the reference elsewhere."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.errors import InvalidProgramError
from scaledmm.ops import matmul
from scaledmm.reference.contract import read_v1, read_v2
from scaledmm.reference.product import Product

V1, V2 = OPS = tuple(operator.attrgetter(name)(torch.ops).default for name in (matmul.V1, matmul.V2))

# Taken at import, before `emulate` can have replaced them.
_KERNELS = {op: torch.library.get_kernel(op, "CPU") for op in OPS}
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def read(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str | None) -> Product:
    if op is V1:
        return read_v1(*args, **kwargs, v1_scales=v1_scales)
    return read_v2(*args, **kwargs)


def arguments_for_out(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> list[Any]:
    """The arguments with which `op` computes what its `.out` overload writes into `out`."""
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    given["out_dtype"] = given.get("out_dtype") or (out.dtype if op is V1 else given["self"].dtype)
    if given["out_dtype"] != out.dtype:
        raise InvalidProgramError(
            f"out is {out.dtype}, but the result is {given['out_dtype']}; pass out's dtype as out_dtype"
        )
    return [given.get(argument.name, argument.default_value) for argument in schema]


def pytorch_result(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], product: Product) -> Tensor | None:
    """None where PyTorch has no CPU kernel for the call that was read as `product`."""
    if product.a.block is not None:
        return None
    try:
        return _KERNELS[op].call_boxed(_CPU, *args, **kwargs)
    except (RuntimeError, ValueError):  # a limit of that kernel, such as the types or strides that it takes
        return None


def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str | None) -> Tensor:
    product = read(op, args, kwargs, v1_scales)
    own = pytorch_result(op, args, kwargs, product)
    return product.result() if own is None else own
