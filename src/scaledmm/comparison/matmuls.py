"""Which nodes of a graph are matmuls, and how far a result of one is from eager's."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.importer.fusion.weights import ROUNDS_WEIGHT
from scaledmm.importer.graphs.editing import is_scaled_mm
from scaledmm.ir import dialect
from scaledmm.reference import eager, floats
from scaledmm.reference.linears import read_linear, read_weight_only
from scaledmm.reference.product import Product

_WEIGHT_ONLY = f"{dialect.WEIGHT_ONLY}.default"
# For each unquantised product: the position of its weight, and how to read it.
_LINEARS: dict[str, tuple[int, Callable[..., Product]]] = {
    "aten.linear.default": (1, read_linear),
    "aten.mm.default": (1, lambda x, weight: read_linear(x, weight.T)),
    "aten.matmul.default": (1, lambda x, weight: read_linear(x, weight.T)),
    "aten.addmm.default": (2, lambda bias, x, weight: read_linear(x, weight.T, bias)),
}


def reference_of(node: Node, constant: Set[Node]) -> Reference | None:
    if node.meta.get(ROUNDS_WEIGHT):
        return _expected_with_rounded_weight
    return _expected if _is_matmul(node, constant) else None


def _is_matmul(node: Node, constant: Set[Node]) -> bool:
    """A scaled matmul, or a linear with a constant weight. Other products count as ordinary operations."""
    if is_scaled_mm(node) or str(node.target) == _WEIGHT_ONLY:
        return True
    if str(node.target) not in _LINEARS or node.kwargs or node in constant:
        return False
    position, _ = _LINEARS[str(node.target)]
    arguments: list[Any] = [argument for argument in node.args if argument is not None]
    weight, result = arguments[position], node.meta["val"]
    biases = [bias.meta["val"].shape for bias in arguments[: position - 1] + arguments[position + 1 :]]
    one_row = all(len(shape) in (1, 2) and str(list(shape)) in _rows(result) for shape in biases)
    return weight in constant and weight.meta["val"].dim() == 2 and result.dtype in floats.HIGH_PRECISION and one_row


def _rows(result: Tensor) -> tuple[str, str]:
    """As text, because comparing a symbolic size would guard on it."""
    return str([result.shape[-1]]), str([1, result.shape[-1]])


def _expected(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    product = _read(node, args, kwargs, v1_scales)
    pytorch = _pytorch_result(node, args, kwargs, product)
    sizes = {"m": len(product.a.elements), "n": len(product.b.elements), "k": product.a.k}
    return Expectation(
        sizes, "reference" if pytorch is None else "PyTorch", functools.partial(_errors, product, pytorch)
    )


def _expected_with_rounded_weight(
    node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str
) -> Expectation:
    """Eager rounds each dequantised value of the weight, which the kernel multiplies by as it is."""
    expected, rounding = _expected(node, args, kwargs, v1_scales), torch.finfo(node.meta["val"].dtype).eps / 2
    return dataclasses.replace(expected, errors=lambda got, sum_error: expected.errors(got, sum_error + rounding))


def _read(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Product:
    if is_scaled_mm(node):
        return eager.read(node.target, args, kwargs, v1_scales)
    reader = read_weight_only if str(node.target) == _WEIGHT_ONLY else _LINEARS[str(node.target)][1]
    return reader(*args, **kwargs)


def _pytorch_result(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], product: Product) -> Tensor | None:
    if is_scaled_mm(node):
        return eager.pytorch_result(node.target, args, kwargs, product)
    target: Any = node.target
    return None if str(target) == _WEIGHT_ONLY else target(*args, **kwargs)


def _errors(product: Product, pytorch: Tensor | None, got: Tensor, sum_error: float) -> Tensor:
    """As shares of the bound. PyTorch's result has an error of its own, so it may be two bounds away."""
    exact = product.exact(sum_error)
    got = got.reshape(exact.value.shape)
    found = exact.errors(got)
    if pytorch is None:
        return found
    distance = (got.double() - pytorch.double().reshape(got.shape)).abs() / (2 * exact.bound)
    return torch.maximum(found, distance.nan_to_num(0, 0))
