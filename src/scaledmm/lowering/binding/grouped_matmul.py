"""Brings a grouped matmul's operands into the form that its kernel takes, and checks its offsets."""

from __future__ import annotations

import math

from scaledmm.formats.operands import Operand
from scaledmm.ir import tensors
from scaledmm.ir.control import loop
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import INDEX, Type, tensor
from scaledmm.ir.values import Value, as_value, select
from scaledmm.lowering.binding import pieces
from scaledmm.lowering.binding.matmul import packed, require_addressable
from scaledmm.lowering.binding.offsets import check_offsets
from scaledmm.lowering.binding.sizes import require_size
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import SIDES, Role

Arguments = dict[GroupedRole, Value]


def bind(binding: Binding) -> Value:
    grouped, packing = binding.description, binding.choice.kernel.packing
    arguments = checked(binding)
    if grouped.is_empty:
        return binding.call(arguments)[0]
    if grouped.cut == "K":
        return _along_k(grouped, binding, arguments)
    if packing:
        arguments[Role.B] = packed(binding.program, grouped.matmul, binding.given, packing)
        arguments.pop(Role.B_SCALE, None)
    return binding.call(arguments)[0]


def _n(arguments: Arguments) -> Size:
    return tensors.sizes(arguments[Role.B])[-2]


def checked(binding: Binding) -> Arguments:
    """The arguments in the kernel's shapes. A size that only a call tells is checked on each call."""
    grouped, given = binding.description, {role: to_builtin(value) for role, value in binding.given.items()}
    arguments: Arguments = {}
    for role, argument in grouped.arguments.items():
        value, wanted = given[role], list[Size | None](argument.shape)
        if len(wanted) == 1:
            value = tensors.reshape(value, [math.prod(tensors.sizes(value))])
            wanted = [_count_of_scales(grouped, given, Role(role))] if wanted == [None] else wanted
        elif role is Role.B and grouped.matmul.dynamic_k:
            wanted[-1] = tensors.dim(given[Role.A], 1)
        for found, size in zip(tensors.sizes(value), wanted, strict=True):
            if size is not None:
                require_size(found, size, binding.where, f"{role} has the wrong size for the other operands")
        shape = [found if size is None else size for found, size in zip(value.type.shape, argument.shape, strict=True)]
        arguments[role] = tensors.cast(value, tensor(tuple(shape), argument.dtype))
    if not grouped.is_empty:
        if grouped.checks_offsets:
            check_offsets(binding, arguments)
        require_addressable(binding, tensors.dim(arguments[Role.A], 0), _n(arguments), grouped.each.k)
    return arguments


def _count_of_scales(grouped: GroupedMatmul, given: Arguments, role: Role) -> Size | None:
    """None if it depends on the offsets."""
    scale, is_cut = grouped.matmul.operand(role).scale, role.of_a or grouped.cut == "K"
    if scale is None or (scale.block_k and is_cut):
        return None
    count = scale.size(tensors.dim(given[Role.A], 0) if role.of_a else _n(given), grouped.matmul.k)
    return count if role.of_a and grouped.cut != "K" else grouped.groups * count


def _along_k(grouped: GroupedMatmul, binding: Binding, arguments: Arguments) -> Value:
    """Each group is a matmul with a dynamic K. IREE may check the offsets only afterwards, so bad ones are clamped."""
    each, shape = grouped.each, [grouped.groups, tensors.dim(arguments[Role.A], 0), _n(arguments)]
    k, sides = (
        tensors.dim(arguments[Role.A], 1) * each.a.element.per_byte,
        list(zip((each.a, each.b), SIDES, strict=True)),
    )

    def scales_of(operand: Operand, elements: Role, length: Value) -> Size:
        return operand.scale.size(tensors.dim(arguments[elements], 0), length) if operand.scale else 0

    def visit(group: Value, result: Value, start: Value, *used: Value) -> list[Value]:
        end = tensors.extract(arguments[OFFSETS], group).to(INDEX, signed=True).max(start).min(k)
        for (operand, (elements, scales, _)), first in zip(sides, used, strict=True):
            if scales in arguments:
                fits = first + scales_of(operand, elements, end - start) <= tensors.dim(arguments[scales], 0)
                end = select(fits, end, start)
        given, next_used = {}, []
        for (operand, (elements, scales, outer)), first in zip(sides, used, strict=True):
            count, given[elements] = scales_of(operand, elements, end - start), arguments[elements]
            own = first, count
            if isinstance(count, Value):  # an empty group takes one scale, since GPU drivers refuse an empty grid
                own = select(count > 0, first, 0), count.max(1).min(tensors.dim(arguments[scales], 0))
            for role, span in (scales, own), (outer, (group, 1)):
                if role in arguments:
                    given[role] = tensors.rows_of(arguments[role], *span)
            next_used.append(first + count)
        product = tensors.reshape(pieces.product(each, given, start, end - start, binding.call), [1, *shape[1:]])
        return [tensors.with_rows(tensors.known_as(result, shape), group, product), end, *next_used]

    blank, zero = tensors.full(shape, 0, Type(each.result.storage)), as_value(0)
    return tensors.known_as(loop(0, grouped.groups, 1, visit, [blank, zero, zero, zero])[0], shape)
