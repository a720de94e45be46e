"""Where each argument of a matmul comes from. TOSA cannot unpack, unswizzle or reinterpret what ops compute."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core import dtypes, views
from scaledmm.core.weights import Array
from scaledmm.exporter import constants
from scaledmm.ir import dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import family
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.kernels.portable.matmul import interface
from scaledmm.ops.matmul import Role

_REINTERPRETS = "torch.aten.view.dtype"
_KEEPS_ELEMENTS = views.SAME_ORDER | views.PERMUTATIONS | {"torch.tensor_static_info_cast"}
_PARTNERS = {Role.A: Role.A_SCALE, Role.B: Role.B_SCALE}


@dataclass(frozen=True)
class Constant:
    key: tuple[object, ...]  # equal for constants that are the same after conversion
    codes: Array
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


def find(program: Program, operation: mlir.Operation, role: Role, type: Type) -> Source:
    """Raises Inexpressible with the reason."""
    matmul, given = dialect.description_of(operation), dialect.arguments_of(operation)
    inner = interface.expressible(matmul)
    side, wanted = matmul.operand(role), inner.operand(role)
    roles = [role, _PARTNERS[role]] if tosa.block_element(type) and interface.is_mx(wanted) else [role]
    reading = (type, side.scale) if roles[-1] in _PARTNERS.values() else (type,)
    names = [dialect.weight_name(given[each]) for each in roles]
    if all(name in program.weights for name in names) and None not in type.shape:
        codes, *scales = (
            constants.converted(matmul, r, program.weights[str(n)].load()) for r, n in zip(roles, names, strict=True)
        )
        if scales and (scales[0] == 255).any():
            raise Inexpressible(f"a scale of {role} is NaN, which MLIR cannot read in a block-scaled constant")
        return Constant((*names, *reading), codes, scales[0] if scales else None)
    paths = [_views(given[each]) for each in roles]
    dtype = matmul.arguments[role].dtype
    is_movable = dtype in (*dtypes.HIGH_PRECISION, *tosa.ORDINARY_FP8) and tosa.dtype_of(type) == dtype
    is_movable &= all(view.name != _REINTERPRETS for view in paths[0][1])
    is_plain = role not in _PARTNERS.values() or side.scale == wanted.scale
    if not (is_movable and is_plain) and all(isinstance(root.raw, mlir.BlockArgument) for root, _ in paths):
        views = tuple(_signature(view) for _, path in paths for view in path)
        return Input(tuple(root.raw.arg_number for root, _ in paths), (*views, *reading))
    if is_movable and (is_plain or None not in type.shape):
        return Computed(None if is_plain else constants.scale_offsets(matmul, role))
    made = "is part constant" if any(names) else "is computed"
    raise Inexpressible(f"{role} {made}, and TOSA has no ops that would make it a {type} from its stored form")


def _views(value: Value) -> tuple[Value, list[mlir.Operation]]:
    """The tensor that `value` is a view of, and the views between them."""
    path = []
    while (view := producer(value)) is not None and family(view) in _KEEPS_ELEMENTS:
        path.append(view)
        value = operands(view)[0]
    return value, path


def _signature(view: mlir.Operation) -> object:
    return (view.name, str(view.result.type)) if view.name in (_REINTERPRETS, "torch.aten.t") else view.result
