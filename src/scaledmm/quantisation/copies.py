"""Copies a user's module, which may hold more than `copy.deepcopy` gets right."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scaledmm.errors import InputError


def copied(module: nn.Module, replacements: Mapping[int, object]) -> nn.Module:
    """`replacements` stand in for the objects of those ids."""
    copies: dict[int, Any] = dict(replacements)
    try:
        with _WithoutHistory():
            result = copy.deepcopy(module, copies)
    except Exception as error:  # the user's attributes may raise anything
        raise InputError(
            f"quantize cannot copy this {type(module).__name__}: {error}; take that out of the module, and add it to "
            "the quantised one"
        ) from error
    copies.pop(id(copies), None)  # where deepcopy keeps the originals alive
    for held in (*copies.values(), *map(vars, result.modules())):
        if isinstance(held, (dict, list)):
            items: list[tuple[Any, Any]] = list(held.items() if isinstance(held, dict) else enumerate(held))
            for key, each in items:
                if (rebound := _rebound(copies, each)) is not each:
                    held[key] = rebound
    return result


class _WithoutHistory(TorchFunctionMode):
    """PyTorch refuses to copy a tensor that has a gradient's history, as a kept result or `weight_norm`'s does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _rebound(copies: Mapping[int, Any], held: Any) -> Any:
    if type(held) is tuple:
        items = tuple(_rebound(copies, each) for each in held)
        return held if all(map(operator.is_, items, held)) else items
    return _closing_over(copies, held) if isinstance(held, FunctionType) else held


def _closing_over(copies: Mapping[int, Any], function: FunctionType) -> FunctionType:
    """Functions are not copied, so `lambda x: self.layer(x)` would go on calling the original's layer."""

    def moved(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # of a cell that is empty
            if isinstance(held := cell.cell_contents, (nn.Module, list, tuple, dict)) and id(held) in copies:
                return CellType(copies[id(held)])
            if isinstance(held, MethodType) and id(held.__self__) in copies:
                return CellType(getattr(copies[id(held.__self__)], held.__name__, held))
        return cell

    closure = function.__closure__ or ()
    if all(moved(cell) is cell for cell in closure):
        return function
    cells = tuple(map(moved, closure))
    result = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
