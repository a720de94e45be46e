"""Reads the arguments of PyTorch's grouped matmuls in the Torch dialect. None is what the IR does not say."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from scaledmm.errors import Diagnostic, InputError
from scaledmm.formats import dtypes, recipes
from scaledmm.importer.dialect.call_sites import CallOperand, Reader, Site, Tensor
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, origin
from scaledmm.ir.torch_ops import OPAQUE, name_of
from scaledmm.ops.grouped_matmul import UNSCALED, V1, V2, Cut

_SCALES = ("scale_a", "recipe_a", "swizzle_a", "scale_b", "recipe_b", "swizzle_b")
ARGUMENTS = {
    V1: ("self", "mat2", "scale_a", "scale_b", "offs", "bias", "scale_result", "out_dtype", "use_fast_accum"),
    V2: ("self", "mat2", *_SCALES, "offs", "bias", "out_dtype", "contraction_dim", "use_fast_accum"),
    UNSCALED: ("self", "mat2", "offs", "bias", "out_dtype"),
}
_CUTS: dict[tuple[int, ...], Cut] = {(2, 3): "M", (3, 2): "N", (2, 2): "K", (3, 3): "none"}


@dataclass(frozen=True)
class GroupedSite:
    op: str
    call: Site  # the older op's recipes are spelled out, and the unscaled op's lists are empty
    offsets: Tensor | None

    @property
    def cut(self) -> Cut | None:
        return _CUTS.get(tuple(len(side.operand.shape or ()) for side in self.call.sides))

    @property
    def group_counts(self) -> dict[str, int]:
        """By the arguments that tell one."""
        shapes = {side.name: side.operand.shape for side in self.call.sides if len(side.operand.shape or ()) == 3}
        shapes |= {"offs": self.offsets.shape} if self.offsets and len(self.offsets.shape or ()) == 1 else {}
        return {name: shape[0] for name, shape in shapes.items() if shape and shape[0] is not None}

    @property
    def groups(self) -> int | None:
        return next(iter(self.group_counts.values()), None)

    @property
    def one_group(self) -> Site:
        """The call without the operands' axis of groups, which is how the plain op's rules can read it."""
        a, b = (
            replace(side, operand=replace(side.operand, shape=side.operand.shape and side.operand.shape[-2:]))
            for side in self.call.sides
        )
        return replace(self.call, a=a, b=b, contraction_dim=())


def read_grouped_sites(program: Program) -> Iterator[tuple[mlir.Operation, GroupedSite]]:
    reader = Reader()
    for operation in program.operations(OPAQUE):
        if (op := name_of(operation)) not in ARGUMENTS:
            continue
        names = ARGUMENTS[op]
        if (len(operation.operands), len(operation.results)) != (len(names), 1):
            fault = f"{op} must have one result, and the operands {', '.join(names)}"
            raise InputError(str(Diagnostic(origin(operation), fault)))
        call = reader.site(operation, names, default_result=None if op == UNSCALED else dtypes.BF16.mlir)
        call = replace(call, a=_with_recipe(call.a), b=_with_recipe(call.b)) if op == V1 else call
        yield operation, GroupedSite(op, call, reader.optional(operation, names.index("offs")))


def _with_recipe(side: CallOperand) -> CallOperand:
    """The older op has two recipes, and tells them apart by the type of the scales."""
    if side.scales and side.scales[0].dtype == dtypes.E8M0:
        return replace(side, recipe=(recipes.BLOCK_1X32.number,), swizzle=(1,))
    return replace(side, recipe=(recipes.ROW_WISE.number,), swizzle=())
