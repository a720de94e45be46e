"""Copies a user's module, which may hold more than `copy.deepcopy` gets right."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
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
    for part in result.modules():
        functions = {name: each for name, each in vars(part).items() if isinstance(each, FunctionType)}
        vars(part).update({name: _closing_over(copies, each) for name, each in functions.items()})
    return result


class _WithoutHistory(TorchFunctionMode):
    """PyTorch refuses to copy a tensor that has a gradient's history, as a kept result or `weight_norm`'s does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _closing_over(copies: Mapping[int, Any], function: FunctionType) -> FunctionType:
    """Functions are not copied, so `lambda x: self.layer(x)` would go on calling the original's layer."""

    def moved(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # of a cell that is empty
            if isinstance(held := cell.cell_contents, nn.Module) and id(held) in copies:
                return CellType(copies[id(held)])
        return cell

    closure = function.__closure__ or ()
    if all(moved(cell) is cell for cell in closure):
        return function
    cells = tuple(map(moved, closure))
    result = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
