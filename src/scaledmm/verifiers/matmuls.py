"""The verifier of the scaled matmul, in both of its spellings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from scaledmm.errors import Origin
from scaledmm.formats.operands import Operand
from scaledmm.formats.recipes import SWIZZLE_LAYOUTS, layout_name, pair_name
from scaledmm.importer.dialect.call_sites import V1, V2, Site, read_sites
from scaledmm.ir.program import Program, origin
from scaledmm.verifiers import legacy
from scaledmm.verifiers.findings import Call, Finding, Verdict
from scaledmm.verifiers.limits import LIMITS
from scaledmm.verifiers.rules import OPERAND_TYPES, RULES, Faults, pair_of


def examine(program: Program) -> list[Finding[Site]]:
    return [Finding(op, site, _judge(origin(op), site)) for op, site in read_sites(program, V1, V2)]


def _judge(where: Origin, site: Site) -> Call:
    is_upgraded = site.a.recipe is not None or not site.is_v1
    spelled = site if is_upgraded else legacy.with_recipe(site)
    verdict: Verdict = "invalid"
    faults = _faults(RULES, spelled) + ([] if is_upgraded else list(legacy.invalid(site)))
    if not faults and site.examples is not None:
        faults = [f"R9: in the example inputs, {fault}" for fault in RULES["R9"](spelled.with_example_shapes())]
    if not faults:
        faults = _faults(LIMITS, spelled)
        faults = faults or ([] if is_upgraded else list(legacy.unsupported(site)))
        verdict = "unsupported" if faults else "valid"
    recipe, layout = _names(spelled)
    sizes = site.a.rows, site.b.rows, site.k
    return Call(where.layer, where.file, where.line, recipe, *sizes, layout, verdict, "\n".join(faults))


def _faults(checks: Mapping[str, Callable[[Site], Faults]], site: Site) -> list[str]:
    return [f"{name}: {fault}" for name, check in checks.items() for fault in check(site)]


def operands_of(site: Site) -> tuple[Operand, Operand] | None:
    pair, a, b = pair_of(site), site.a.operand.dtype, site.b.operand.dtype
    if pair is None or a not in OPERAND_TYPES or b not in OPERAND_TYPES:
        return None
    return pair.operands(a, b, SWIZZLE_LAYOUTS.get(site.a.first_swizzle or 0))


def _names(site: Site) -> tuple[str, str]:
    operands = operands_of(site)
    if operands is None:
        return "", ""
    one_layout = site.a.first_swizzle == site.b.first_swizzle and site.a.first_swizzle in SWIZZLE_LAYOUTS
    return pair_name(*operands), layout_name(*operands) if one_layout and site.has_layout else ""
