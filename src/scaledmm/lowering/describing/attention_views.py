"""Moves the views around an attention into its description, so that IREE copies nothing for them."""

from __future__ import annotations

import dataclasses

from scaledmm.core import views
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, producer, replace
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import family, shape_of
from scaledmm.ir.values import Value
from scaledmm.ops.registry import ATTENTION


def absorb_attention_views(program: Program) -> None:
    operations = program.operations(ATTENTION.ir_name)
    for operation in operations:
        attention, arguments = dialect.description_of(operation), dialect.arguments_of(operation)
        if attention.tokens_first:
            continue
        swaps = {name: _swap_before(arguments[name]) for name in ("query", "key", "value")}
        arguments |= {name: operands(swap)[0] for name, swap in swaps.items() if swap is not None}
        users = [use.owner.operation for use in operation.result.uses]
        last = swaps["result"] = users[0] if len(users) == 1 and _swaps_heads_and_tokens(users[0]) else None
        attention = dataclasses.replace(
            attention, tokens_first=tuple(name for name in swaps if swaps[name] is not None)
        )
        if attention.mask:
            arguments["mask"] = _unexpanded(arguments["mask"])
            mask = dataclasses.replace(attention.mask, shape=shape_of(arguments["mask"]))
            attention = dataclasses.replace(attention, mask=mask)
        replaced = operation if last is None else last
        with before(operation):
            replace(replaced, [dialect.described(attention, arguments, replaced.result.type)])
    if operations:
        erase_dead(program)


def _swap_before(value: Value) -> mlir.Operation | None:
    while (source := producer(value)) is not None and family(source) in views.COPIES:
        value = operands(source)[0]
    return source if source is not None and _swaps_heads_and_tokens(source) else None


def _swaps_heads_and_tokens(operation: mlir.Operation) -> bool:
    if family(operation) not in ("transpose", "permute"):
        return False
    x, *axes = TorchCall.of(operation).arguments
    rank, axes = len(x.shape), axes[0] if family(operation) == "permute" else axes
    if rank < 3 or axes is ... or ... in axes:
        return False
    axes, swapped = [axis % rank for axis in axes], [rank - 2, rank - 3]
    return (
        axes == [*range(rank - 3), *swapped, rank - 1] if family(operation) == "permute" else set(axes) == set(swapped)
    )


def _unexpanded(mask: Value) -> Value:
    source = producer(mask, "torch.aten.expand")
    if source is None:
        return mask
    own, whole = shape_of(operands(source)[0]), shape_of(mask)
    fits = len(own) >= 2 and all(size in (1, full) for size, full in zip(own[::-1], whole[::-1], strict=False))
    return operands(source)[0] if fits else mask
