"""The dispatch that prepares A. It also computes the norm, the activation or the residual that A comes from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from scaledmm.formats.dtypes import F32, HIGH_PRECISION
from scaledmm.ir import dialect, tensors
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, stored_as, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.ir.views import readers, viewed
from scaledmm.kernels.cpu import rows
from scaledmm.kernels.cpu.matmul.plan import CpuPlan, prepared_rows
from scaledmm.kernels.cpu.matmul.prepare import ROWS, SOURCES, prepare_rows
from scaledmm.kernels.cpu.matmul.reading import Reader
from scaledmm.kernels.kernel import Rows, Site, kernel_name
from scaledmm.kernels.rows.tracing import Traced, identity, served_too, trace
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.targets.cpu import STACK_BYTES

_MOST_ROW_BYTES = STACK_BYTES - 8192
_LEAST_GROUPS = 16  # among which few rows are shared out


@dataclass(frozen=True)
class Order:
    """Which rows of A each workgroup prepares, and where to. A convolution has its own."""

    facts: object  # all that its code depends on
    sizes: list[Size]
    grid: list[Size]
    words: Size  # of the result
    # `run(prepare, result, *sizes)`, where `prepare(m, first, last, source)` is as `prepare_rows`. It must ask for
    # every row of A, if others need a value on the way.
    run: Callable[..., None]


def takes_in(plan: CpuPlan) -> bool:
    """Whether a row of A is whole vectors of floats that fit on the stack, and needs nothing of the other rows."""
    arguments, k = plan.matmul.arguments, plan.matmul.k
    dtype = arguments[Role.A].dtype
    if dtype not in HIGH_PRECISION or Role.A_SCALE in arguments or Reader(plan, Role.A).needs_largest_of_all:
        return False
    return k % plan.isa.lanes == 0 and k * dtype.bits // 8 <= _MOST_ROW_BYTES


def prepared(plan: CpuPlan, site: Site, arguments: Mapping[Role, Value]) -> Value | None:
    """Matmuls that prepare the same A alike share it. None for one stored row, which needs no dispatch of its own."""
    given, form = {role: arguments[role] for role in SOURCES if role in arguments}, _form(plan.matmul)
    if (key := (form, *(identity(site, value) for value in given.values()))) not in site.built:
        traced = None
        if takes_in(plan):
            if len(given) == 1:
                others = (each for each in readers(viewed(given[Role.A])) if each.name == dialect.MATMUL)
                served_too([each for each in others if _form(dialect.description_of(each)) == form])
            traced = trace(site, [given[Role.A]], rows.limits(plan.isa))
            if not traced.computes and _is_prepared_in_place(plan, site):
                return None
        site.built[key] = launch(plan, site, given, traced, _by_rows(plan, tensors.dim(given[Role.A], 0)))
    found: Value = site.built[key]
    return found


def _is_prepared_in_place(plan: CpuPlan, site: Site) -> bool:
    return site.rows.given(plan.matmul.m) is Rows.ONE and plan.is_small and 4 * plan.row_words <= STACK_BYTES // 2


def _form(matmul: Matmul) -> Matmul:
    """All that decides how A is prepared."""
    return replace(matmul, n=None, result=F32, bias=None, fast_accum=False)


def launch(plan: CpuPlan, site: Site, given: dict[Role, Value], traced: Traced | None, order: Order) -> Value:
    m, element, form = tensors.dim(given[Role.A], 0), given[Role.A].type.element, _form(plan.matmul)
    if (reader := Reader(plan, Role.A)).needs_largest_of_all:
        given[Role.A_SCALE] = reader.largest_of_all(kernel_name("scaledmm_largest", form), given[Role.A], m)
    traced = traced if traced and traced.computes else None
    sizes, read, stored = (traced.graph.sizes, traced.graph.tensors, traced.stored) if traced else ([], [], {})
    if traced:
        del given[Role.A]

    def body(*arguments: Size | Buffer) -> None:
        numbers = [each for each in arguments[len(order.sizes) :] if isinstance(each, Value)]
        *buffers, result = (each for each in arguments if isinstance(each, Buffer))
        sources = dict(zip(given, buffers, strict=False))

        def prepare(m: Size, first: Value, last: Value, source: Callable[[Value], Value]) -> None:
            def computed(row: Value) -> Value:
                """A is then one row on the stack."""
                assert traced is not None
                made = rows.Row(plan.isa, traced, buffers[len(given) :], numbers, source(row))
                made.store(traced.roots[0], plan.matmul.k, sources[Role.A])
                return as_value(0)

            prepare_rows(plan, m, sources, result, first, last, computed if traced else source)

        if traced:
            sources[Role.A] = scratch(plan.matmul.k, stored_as(element))
        order.run(prepare, result, *arguments[: len(order.sizes)])

    inputs = [*given.values(), *read]
    outputs: list[tuple[list[Size], Type]] = [([m, width], type) for width, type in stored.values()]
    graph = traced and (traced.graph.nodes, traced.roots, stored)
    name = kernel_name("scaledmm_prepare", form, order.facts, graph, [value.type for value in inputs])
    outputs.append(([order.words], I32))
    *matrices, result = dispatch(name, order.grid, [*order.sizes, *sizes], inputs, outputs, body)
    if traced:
        traced.redirect(site, matrices)
    return result


def _by_rows(plan: CpuPlan, m: Size) -> Order:
    def run(prepare: Callable[..., None], result: Buffer, m: Size) -> None:
        first = workgroup() * _rows_at_once(m)
        prepare(m, first, (first + _rows_at_once(m)).min(prepared_rows(m)), lambda row: row.min(m - 1))

    step: Any = _rows_at_once(m)  # a number if `m` is one
    grid = [(prepared_rows(m) + step - 1) // step]
    return Order(None, [m], grid, plan.row_factor_at(prepared_rows(m), m), run)


def _rows_at_once(m: Size) -> Size:
    share = m // _LEAST_GROUPS
    return min(max(share, 1), ROWS) if isinstance(share, int) else share.max(1).min(ROWS)
