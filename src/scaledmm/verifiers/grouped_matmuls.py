"""The verifier of PyTorch's three grouped matmuls, and the valid calls of them that scaledmm does not compile."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.errors import Origin
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.formats.operands import Operand
from scaledmm.formats.recipes import layout_name, pair_name
from scaledmm.formats.scale_shapes import shape_text
from scaledmm.importer.dialect.grouped_sites import GroupedSite, read_grouped_sites
from scaledmm.ir.program import Program, origin
from scaledmm.ops.grouped_matmul import UNSCALED
from scaledmm.verifiers import limits, matmuls
from scaledmm.verifiers.findings import Call, Finding, Verdict
from scaledmm.verifiers.grouped_rules import RULES, of_one_group
from scaledmm.verifiers.rules import Faults, pair_of, swizzle_name


def examine(program: Program) -> list[Finding[GroupedSite]]:
    return [Finding(op, site, _judge(origin(op), site)) for op, site in read_grouped_sites(program)]


def operands_of(site: GroupedSite) -> tuple[Operand, Operand] | None:
    if site.op != UNSCALED:
        return matmuls.operands_of(site.call)
    element = site.call.a.operand.dtype
    return (Operand(element), Operand(element)) if element in HIGH_PRECISION else None


def stated_k(site: GroupedSite) -> int | None:
    return site.one_group.stored_k if site.op == UNSCALED else site.one_group.k


def _judge(where: Origin, site: GroupedSite) -> Call:
    invalid = [f"{name}: {fault}" for name, rule in RULES.items() for fault in rule(site)]
    faults = invalid or [f"{name}: {fault}" for name, limit in LIMITS.items() for fault in limit(site)]
    verdict: Verdict = "invalid" if invalid else "unsupported" if faults else "valid"
    operands, one = operands_of(site), site.one_group
    recipe, layout = (pair_name(*operands), layout_name(*operands)) if operands else ("", "")
    sizes = one.a.rows, one.b.rows, stated_k(site)
    return Call(where.layer, where.file, where.line, recipe, *sizes, layout, verdict, "\n".join(faults))


def _other_contraction(site: GroupedSite) -> Faults:
    dims, (a, b) = site.call.contraction_dim, (len(side.operand.shape or ()) for side in site.call.sides)
    if dims and None not in dims and dims not in [(i, j) for i in (-1, a - 1) for j in (-2, b - 2)]:
        yield f"contraction_dim is {shape_text(dims)}, which PyTorch's kernels ignore; transpose the operands instead"


def _other_swizzle(site: GroupedSite) -> Faults:
    pair = pair_of(site.call)
    if pair is None or not pair.a[0].swizzles:
        yield from limits.LIMITS["U7"](site.call)
        return
    for side in site.call.sides:
        if side.first_swizzle is not None and side.first_swizzle != SWIZZLE_32_4_4.swizzle:
            yield (
                f"swizzle_{side.name} is {swizzle_name(side.first_swizzle)}, but PyTorch's grouped kernels read every "
                "block scale as SWIZZLE_32_4_4; swizzle each group's scales, and name that layout"
            )


def _unknown_types(site: GroupedSite) -> Faults:
    yield from limits.LIMITS["U10"](site.call)
    if site.offsets and (site.offsets.shape is None or site.offsets.element is None):
        yield "a kernel needs the rank and the dtype of offs, which its type lacks"
    if site.cut and site.groups is None:
        yield "the number of groups is dynamic, and a kernel is made for one; make it static"
    if site.cut not in (None, "K") and site.one_group.stored_k is None:
        yield "K is dynamic, which it may be only where the offsets cut it; make it static"


LIMITS: dict[str, Callable[[GroupedSite], Faults]] = {
    "U1": of_one_group(limits.LIMITS["U1"]),
    "U2": of_one_group(limits.LIMITS["U2"]),
    "U3": _other_contraction,
    "U7": _other_swizzle,
    "U9": lambda site: limits.LIMITS["U9"](site.call),
    "U10": _unknown_types,
}
