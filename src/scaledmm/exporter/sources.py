"""Where each argument of a matmul comes from. TOSA cannot unpack, unswizzle or reinterpret what ops compute."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scaledmm.core import views
from scaledmm.core.weights import Array
from scaledmm.exporter import constants
from scaledmm.formats import dtypes
from scaledmm.ir import dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import family
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa import grouped, interface
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role

_REINTERPRETS = "torch.aten.view.dtype"
_KEEPS_ELEMENTS = views.SAME_ORDER | views.PERMUTATIONS | {"torch.tensor_static_info_cast"}
_PARTNERS = {Role.A: Role.A_SCALE, Role.B: Role.B_SCALE}


@dataclass(frozen=True)
class Constant:
    key: tuple[object, ...]  # equal for constants that are the same after conversion
    name: str  # of the weight that it is made from
    codes: Callable[[], Array] | None  # None if they are that weight's own
    scales: Array | None


@dataclass(frozen=True)
class Input:
    """Made by the caller, from these inputs of the original program."""

    indices: tuple[int, ...]
    key: tuple[object, ...]


@dataclass(frozen=True)
class Computed:
    """Reshaped and padded in TOSA."""

    offsets: Array | None  # to gather scales from, unless their layout is plain


class Inexpressible(Exception):
    pass


Source = Constant | Input | Computed


def find(program: Program, operation: mlir.Operation, key: grouped.Key, type: Type) -> Source:
    """Raises Inexpressible with the reason."""
    matmul, given = dialect.description_of(operation), dialect.arguments_of(operation)
    if isinstance(matmul, GroupedMatmul):
        return _of_grouped(program, matmul, given, key, type)
    return _of_plain(program, matmul, given, Role(str(key)), type)


def _of_grouped(
    program: Program, matmul: GroupedMatmul, given: Mapping[Any, Value], key: grouped.Key, type: Type
) -> Source:
    if not isinstance(key, Role | grouped.OfGroup):
        return Computed(None)
    role, group = (key.role, key.group) if isinstance(key, grouped.OfGroup) else (key, None)
    source = _of_plain(program, matmul.matmul, given, role, type, group, matmul.groups)
    has_scales = role is Role.A_SCALE or (role is Role.A and tosa.block_element(type))
    if has_scales and matmul.a.scale and matmul.a.scale.block_k and not isinstance(source, Input):
        raise Inexpressible("the layout of A's scales depends on the offsets, so they must be an input")
    return source


def _of_plain(
    program: Program,
    matmul: Matmul,
    given: Mapping[Any, Value],
    role: Role,
    type: Type,
    group: int | None = None,
    groups: int = 1,
) -> Source:
    """With `group`, the argument is that group's part of what is given."""

    def load(name: str, of: Role) -> Array:
        whole = program.weights[name].load()
        part = whole if group is None else (whole if of is Role.B else whole.reshape(groups, -1))[group]
        return constants.converted(matmul, of, part)

    inner = interface.expressible(matmul)
    side, wanted = matmul.operand(role), inner.operand(role)
    roles = [role, _PARTNERS[role]] if tosa.block_element(type) and interface.is_mx(wanted) else [role]
    reading = (type, group, side.scale) if roles[-1] in _PARTNERS.values() else (type, group)
    names = [dialect.weight_name(given[each]) for each in roles]
    if all(name in program.weights for name in names) and None not in type.shape:
        scales = [load(str(name), partner) for partner, name in zip(roles[1:], names[1:], strict=True)]
        if scales and (scales[0] == 255).any():
            raise Inexpressible(f"a scale of {role} is NaN, which MLIR cannot read in a block-scaled constant")
        is_own = role in (Role.A, Role.B) and side.element == wanted.element and inner.k == matmul.k
        is_own &= group is None and side.element.bits == 8
        codes = None if is_own else functools.partial(load, str(names[0]), role)
        return Constant((*names, *reading), str(names[0]), codes, scales[0] if scales else None)
    paths = [_views(given[each]) for each in roles]
    dtype = matmul.arguments[role].dtype
    is_movable = dtype in (*dtypes.HIGH_PRECISION, *tosa.ORDINARY_FP8) and tosa.dtype_of(type) == dtype
    is_movable &= group is None and all(view.name != _REINTERPRETS for view in paths[0][1])
    is_plain = role not in _PARTNERS.values() or side.scale == wanted.scale
    if not (is_movable and is_plain) and all(_is_input(root) for root, _ in paths):
        views = tuple(_signature(view) for _, path in paths for view in path)
        return Input(tuple(root.raw.arg_number for root, _ in paths), (*views, *reading))
    if is_movable and (is_plain or None not in type.shape):
        return Computed(None if is_plain else constants.scale_offsets(matmul, role))
    made = "is part constant" if any(names) else "is computed"
    raise Inexpressible(f"{role} {made}, and TOSA has no ops that would make it a {type} from its stored form")


def _is_input(value: Value) -> bool:
    return isinstance(value.raw, mlir.BlockArgument) and value.raw.owner.owner.operation.name == "func.func"


def _views(value: Value) -> tuple[Value, list[mlir.Operation]]:
    """The tensor that `value` is a view of, and the views between them."""
    path = []
    while (view := producer(value)) is not None and family(view) in _KEEPS_ELEMENTS:
        path.append(view)
        value = operands(view)[0]
    return value, path


def _signature(view: mlir.Operation) -> object:
    return (view.name, str(view.result.type)) if view.name in (_REINTERPRETS, "torch.aten.t") else view.result
